"""What annotations and options mean, and what bad ones are told."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from beartype import beartype
from beartype.roar import BeartypeCallHintViolation
from helpers import TARGETS, assert_close, numbers, refused
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16, Bool, Float, Float32, Int, Int8, Int32, Num, Shaped, UInt32, jaxtyped

import safepallas as sp
from safepallas import GmemIn, In, InOut, Out, Scratch, SmemIn

each_target = pytest.mark.parametrize("target", TARGETS)


@sp.safe_kernel(block={"M": 4, "N": 4, "K": 4}, init={"c": 0})
def matmul(a: Float[In, "M K"], b: Float[In, "K N"], c: Float32[Out, "M N"]):
    c[...] += jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)


def double(x: Num[In, "N"], o: Num[Out, "N"]):
    o[...] = 2 * x[...]


# Sizes


def test_sizes_that_disagree_name_both_arguments():
    with refused(sp.ShapeError, "`K` is 4 in `b`, and 3 in `a`", at="matmul(numbers"):
        matmul(numbers(2, 3), numbers(4, 5))


def test_a_wrong_rank_names_the_argument():
    with refused(sp.ShapeError, "`b` has 1 dimensions", "wants 2", at="matmul(numbers"):
        matmul(numbers(2, 3), numbers(3))


def test_fixed_sizes_and_expressions_are_checked_on_inputs_and_computed_for_outputs():
    @sp.safe_kernel(block={})
    def kernel(edges: Float[In, "N+1"], x: Float[In, "N 2"], o: Float[Out, "2*N"]):
        o[...] = (x[...] * edges[1:][:, None]).ravel()

    edges, x = numbers(4), numbers(3, 2)
    assert_close(kernel(edges, x), (x * edges[1:, None]).ravel())
    with refused(sp.ShapeError, "`N+1` is 3 in `edges`, and 4 in the annotation"):
        kernel(numbers(3), x)
    with refused(sp.ShapeError, "`2` is 5 in `x`"):
        kernel(edges, numbers(3, 5))


def test_an_expression_may_not_come_out_negative():
    @sp.safe_kernel(block={})
    def kernel(x: Float[In, "N"], o: Float[Out, "N-2"]):
        o[...] = x[2:]

    assert kernel(numbers(2)).shape == (0,)
    with refused(sp.ShapeError, "`N-2` of `o` comes to -1"):
        kernel(numbers(1))


def test_an_expression_that_cannot_be_computed_is_refused():
    @sp.safe_kernel(block={})
    def kernel(x: Float[In, "N"], o: Float[Out, "N//{parts}"], *, parts: int):
        o[...] = x[: len(o)]

    assert_close(kernel(numbers(7), parts=2), numbers(7)[:3])
    with refused(sp.ShapeError, "`N//{parts}`", "by zero", at="parts=0"):
        kernel(numbers(7), parts=0)


def test_tiling_an_axis_and_an_expression_of_it_is_refused():
    def kernel(x: Float[In, "N"], o: Float[Out, "N-2"]):
        o[...] = x[...]

    with refused(sp.ShapeError, "both `N` and `N-2`", "window="):
        sp.safe_kernel(kernel, block={"N": 4, "N-2": 4})


def test_an_axis_that_no_input_has_takes_its_size_from_a_static_parameter():
    @sp.safe_kernel(block={"N": 4})
    def arange(o: Int32[Out, "N"], *, N: int = 6):
        o[...] = sp.index("N")

    assert_close(arange(), np.arange(6))
    assert_close(arange(N=np.int64(9)), np.arange(9))
    with refused(sp.ShapeError, "comes to -1"):
        arange(N=-1)
    with refused(sp.SafetyError, "`N` is 2.5, and is annotated `int`"):
        arange(N=2.5)
    with refused(sp.RefTypeError, "static parameter `N`", "static_argnames"):
        jax.jit(lambda n: arange(N=n))(3)


def test_an_expression_on_an_input_may_use_a_static_parameter_that_is_an_axis():
    @sp.safe_kernel(block={"G": None})
    def widths(offsets: Int[SmemIn, "G+1"], o: Int[Out, "G"], *, G: int):
        o[...] = offsets[sp.program_id("G") + 1] - offsets[sp.program_id("G")]

    assert_close(widths(np.array([0, 2, 7], np.int32), G=2), [2, 5])


def test_an_axis_with_no_size_is_refused():
    @sp.safe_kernel(block={})
    def kernel(x: Float[In, "N"], o: Float[Out, "P"]):
        o[...] = 0

    with refused(sp.ShapeError, "nothing gives the size of `P`", at="def kernel"):
        kernel(numbers(3))


def test_an_axis_may_appear_twice():
    @sp.safe_kernel(block={"N": 4})
    def diagonal(x: Float[In, "N N"], o: Float[Out, "N"]):
        o[...] = jnp.where(jnp.eye(4, dtype=bool), x[...], 0).sum(1)

    assert_close(diagonal(numbers(7, 7)), numbers(7, 7).diagonal())
    with refused(sp.ShapeError, "`N` is 6 in `x`, and 7"):
        diagonal(numbers(7, 6))


def test_anonymous_axes_stay_whole():
    @sp.safe_kernel(block={"N": 4})
    def kernel(x: Float[In, "... N _"], o: Float[Out, "N"]):
        o[...] = x[...].sum(-1).reshape(-1, 4).sum(0)

    x = numbers(2, 3, 7, 5)
    assert_close(kernel(x), x.sum((0, 1, 3)))


@sp.safe_kernel(block={"M": 4, "N": 4})
def add(x: Float[In, "#M #N"], y: Float[In, "#M #N"], o: Float[Out, "M N"]):
    o[...] = x[...] + y[...]


@pytest.mark.parametrize("shapes", [((1, 7), (6, 1)), ((6, 7), (1, 1)), ((1, 1), (1, 1)), ((1, 7), (0, 1))], ids=str)
def test_a_broadcast_axis_of_size_one_stretches(shapes):
    x, y = (numbers(*shape) for shape in shapes)
    for target in TARGETS:
        assert_close(add.on(target)(x, y), x + y)


def test_a_broadcast_axis_of_another_size_is_refused():
    with refused(sp.ShapeError, "`M` is 2 in `y`, and 6 in `x`"):
        add(numbers(6, 7), numbers(2, 7))


# Batches


@sp.safe_kernel(block={})
def centre(x: Float[In, "*batch D"], shift: Float[In, "*#batch D"], o: Float[Out, "*batch D"]):
    o[...] = x[...] - x[...].mean(-1, keepdims=True) + shift[...]


@pytest.mark.parametrize("block", [{}, {"*batch": 4}, {"batch": 4}], ids=str)
@pytest.mark.parametrize(("batch", "shift"), [((), ()), ((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 3), ()), ((2, 0), (1,))])
def test_a_batch_has_any_rank_and_broadcasts(block, batch, shift):
    x, shift = numbers(*batch, 5), numbers(*shift, 5, seed=1)
    assert_close(centre.replace(block=block)(x, shift), x - x.mean(-1, keepdims=True) + shift)


def test_batches_with_the_same_count_and_another_shape_disagree():
    with refused(sp.ShapeError, "`*batch` is (3, 2) in `shift`, and (2, 3) in `x`"):
        centre(numbers(2, 3, 5), numbers(3, 2, 5))


@sp.safe_kernel(block={"*b": 4})
def outer_sum(x: Float[In, "*#b"], y: Float[In, "*#b"], o: Float[Out, "*b"]):
    o[...] = x[...] + y[...]


def test_batches_that_all_broadcast_stretch_each_other():
    x, y = numbers(3, 1), numbers(2, 1, 2)
    assert_close(outer_sum(x, y), x + y)
    with refused(sp.ShapeError, "`*b`", "`y`"):
        outer_sum(numbers(3), numbers(2))


def test_a_table_with_a_batch_is_indexed_by_the_flat_program_id():
    @sp.safe_kernel(block={})
    def kernel(x: Float[In, "*batch D"], scale: Float[SmemIn, "*batch"], o: Float[Out, "*batch D"]):
        assert x.shape == (5,)
        o[...] = x[...] * scale[sp.program_id("batch")]

    x, scale = numbers(2, 3, 5), numbers(2, 3)
    assert_close(kernel(x, scale), x * scale[..., None])


def test_a_batch_that_no_block_has_keeps_its_dimensions():
    @sp.safe_kernel(block={})
    def kernel(x: Float[GmemIn, "*batch D"], o: Float[Out, "D"]):
        o[...] = x[1, 2]

    assert_close(kernel(numbers(2, 3, 5)), numbers(2, 3, 5)[1, 2])


# Dtypes


def test_a_wrong_dtype_names_the_argument():
    with refused(sp.RefTypeError, "`a` has dtype int32", at="matmul(numbers"):
        matmul(numbers(2, 3, dtype=np.int32), numbers(3, 5))


def test_an_outputs_dtype_is_its_annotations_or_that_of_the_first_input_of_its_category():
    @sp.safe_kernel(block={}, dtype={"chosen": jnp.float16})
    def kernel(
        rate: Float[SmemIn, ""],
        i: Int[In, "N"],
        x: Float[In, "N"],
        y: Float[In, "N"],
        floats: Float[Out, "N"],
        ints: Int[Out, "N"],
        exact: Float32[Out, "N"],
        flags: Bool[Out, "N"],
        chosen: Float[Out, "N"],
    ):
        floats[...] = exact[...] = chosen[...] = x[...] * y[...] * rate[...]
        ints[...], flags[...] = i[...], i[...] < -1

    results = kernel(0.5, numbers(3, dtype=np.int8), numbers(3).astype(jnp.bfloat16), numbers(3))
    assert [str(x.dtype) for x in results] == ["bfloat16", "int8", "float32", "bool", "float16"]


@pytest.mark.parametrize(
    ("dtype", "error", "phrase"),
    [
        ({"o": bool}, sp.RefTypeError, "does not allow"),
        ({"o": "nothing"}, sp.RefTypeError, "Give a dtype"),
        ({"o": None}, sp.RefTypeError, "Give a dtype"),
        ({"o": np.float64}, sp.RefTypeError, "jax_enable_x64"),
        ({"o": np.int32}, sp.RefTypeError, "Stores cast between floats only"),
        ({"x": np.float32}, sp.RefTypeError, "`x`, which is not an output"),
        ({"p": np.float32}, sp.ShapeError, "`p`, which is not a ref"),
    ],
)
def test_a_bad_dtype_option_is_refused(dtype, error, phrase):
    with refused(error, phrase):
        sp.safe_kernel(double, block={}, dtype=dtype)(numbers(3))


def test_an_output_of_a_category_that_no_input_has_needs_a_dtype():
    @sp.safe_kernel(block={})
    def kernel(x: Float[In, "N"], o: Int[Out, "N"]):
        o[...] = x[...].astype(o.dtype)

    with refused(sp.RefTypeError, "no input gives a dtype for `o", "Int32"):
        kernel(numbers(3))
    assert kernel.replace(dtype={"o": jnp.int8})(numbers(3)).dtype == np.int8


# Scalars and optional refs


@sp.safe_kernel(block={"N": 4})
def affine(x: Float[In, "N"], scale: Float[SmemIn, ""], bias: Float[In, "N"] | None, o: Float[Out, "N"]):
    o[...] = x[...] * scale[...] + (0 if bias is None else bias[...])


@each_target
def test_a_scalar_may_be_a_python_number_a_numpy_one_or_an_array(target):
    x, kernel = numbers(7), affine.on(target)
    for scale in (2, 2.0, np.float64(2), np.array(2, np.float32), jnp.asarray(2.0)):
        assert_close(kernel(x, scale), 2 * x)
    assert_close(jax.jit(kernel)(x, 2), 2 * x)


def test_a_python_number_must_fit_its_ref():
    @sp.safe_kernel(block={})
    def kernel(n: Int8[SmemIn, ""], o: Int8[Out, ""]):
        o[...] = n[...]

    assert kernel(-128) == -128
    with refused(sp.RefTypeError, "`n` cannot hold"):
        kernel(128)
    with refused(sp.RefTypeError, "`n` has dtype float32"):
        kernel(1.5)


def test_an_optional_ref_may_be_left_out_or_none():
    x, bias = numbers(7), numbers(7, seed=1)
    assert_close(affine(x, 2, None), 2 * x)
    assert_close(affine(x, 2, bias=bias), 2 * x + bias)
    with refused(sp.ShapeError, "`N` is 3 in `bias`"):
        affine(x, 2, numbers(3))
    with refused(sp.RefTypeError, "`scale` is given None", "| None"):
        affine(x, None)


def test_an_optional_inout_that_is_left_out_comes_back_as_none():
    @sp.safe_kernel(block={"N": 4})
    def kernel(x: Float[In, "N"], o: Float[Out, "N"], total: Float[InOut, ""] | None):
        o[...] = x[...]
        if total is not None:
            total[...] += x[...].sum()

    x = numbers(7)
    assert kernel(x)[1] is None
    assert_close(kernel(x, 1.0)[1], 1 + x.sum())


def test_an_axis_of_a_missing_ref_leaves_the_grid_and_takes_optional_outputs_with_it():
    @sp.safe_kernel(block={"N": 4, "P": 2}, init={"echo": 1})
    def kernel(x: Float[In, "N"], y: Float[In, "P"] | None, o: Float[Out, "N"], echo: Float[Out, "P"] | None):
        assert y is None and echo is None
        o[...] = x[...]

    o, echo = kernel(numbers(7))
    assert_close(o, numbers(7))
    assert echo is None


def test_a_missing_table_is_none_in_a_window():
    @sp.safe_kernel(block={"T": None}, window={"x": {"T": lambda T, order: T if order is None else order[T]}})
    def kernel(x: Float[In, "T D"], order: Int[SmemIn, "T"] | None, o: Float[Out, "T D"]):
        o[...] = x[...]

    x = numbers(3, 2)
    assert_close(kernel(x), x)
    assert_close(kernel(x, np.array([2, 0, 1])), x[[2, 0, 1]])


# Arguments


@each_target
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (0, 3, 5), (5, 0, 3), (0, 0, 0)])
def test_empty_arrays_and_size_one_work(target, m, k, n):
    a, b = numbers(m, k), numbers(k, n)
    assert_close(matmul.on(target)(a, b), a @ b)


def test_numpy_arguments_may_be_wide_and_strided_and_are_never_changed():
    @sp.safe_kernel(block={"M": 2})
    def kernel(x: Float[InOut, "M N"]):
        x[...] += 1

    x = numbers(4, 5, dtype=np.float64).T[::2]
    before, got = x.copy(), kernel(x)
    assert_close(got, before + 1)
    assert got.dtype == np.float32 and (x == before).all()


@pytest.mark.parametrize(
    ("arguments", "error", "phrase"),
    [
        (([[1.0]], numbers(1, 1)), sp.RefTypeError, "`a` is given a list"),
        ((numbers(1, 1),), sp.SafetyError, "'b'"),
        ((numbers(1, 1),) * 3, sp.SafetyError, "outputs are returned"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(arguments, error, phrase):
    with refused(error, phrase, at="matmul(*arguments)"):
        matmul(*arguments)


# Signatures


def unannotated(x, o: Float[Out, "N"]): ...
def of_an_array(x: Float[Array, "N"], o: Float[Out, "N"]): ...
def of_a_bare_ref(x: In, o: Float[Out, "N"]): ...
def of_a_union(x: Float[In, "N"] | Int[In, "N"], o: Float[Out, "N"]): ...
def of_none(x: None, o: Float[Out, "N"]): ...
def of_many(*x: Float[In, "N"]): ...
def no_output(x: Float[In, "N"]): ...
def nameless_output(x: Float[In, "N"], o: Float[Out, "..."]): ...
def unreadable(x: "Float[Missing, 'N']"): ...


@pytest.mark.parametrize(
    ("function", "error", "phrase"),
    [
        (unannotated, sp.RefTypeError, "`x` has no annotation"),
        (of_an_array, sp.RefTypeError, "`x` is annotated `Float[Array, 'N']`"),
        (of_a_bare_ref, sp.RefTypeError, "`x` is annotated `In`"),
        (of_a_union, sp.RefTypeError, "`x` is annotated"),
        (of_none, sp.RefTypeError, "`x` is annotated `None`"),
        (of_many, sp.RefTypeError, "takes `*x`"),
        (no_output, sp.RefTypeError, "has no output"),
        (nameless_output, sp.ShapeError, "needs a name or a size"),
        (unreadable, sp.RefTypeError, "'Missing' is not defined"),
    ],
)
def test_a_bad_signature_is_refused_at_its_line(function, error, phrase):
    with refused(error, phrase, at=f"def {function.__name__}"):
        sp.safe_kernel(function)


def test_postponed_annotations_may_name_locals():
    Half = BFloat16

    @sp.safe_kernel(block={"N": 4})
    def kernel(x: "Float[In, 'N']", o: "Half[Out, 'N']"):
        o[...] = x[...]

    assert kernel(numbers(7)).dtype == jnp.bfloat16


def test_a_body_that_returns_a_value_is_refused():
    @sp.safe_kernel(block={})
    def kernel(x: Float[In, "N"], o: Float[Out, "N"]):
        return x[...]

    with refused(sp.RefTypeError, "returns a value", "`Out`"):
        kernel(numbers(3))


# Options


@pytest.mark.parametrize(
    ("options", "error", "phrase"),
    [
        ({"block": {"M": 4}}, sp.ShapeError, "`block` names `M`"),
        ({"block": {"N": 0}}, sp.ShapeError, "`N` is 0"),
        ({"block": {"N": -4}}, sp.ShapeError, "`N` is -4"),
        ({"block": {"N": 4.0}}, sp.ShapeError, "`N` is 4.0"),
        ({"block": {"N": True}}, sp.ShapeError, "`N` is True"),
        ({"block": (4,)}, sp.ShapeError, "maps axis names to sizes"),
        ({"block": {}, "sequential": ("N",)}, sp.ShapeError, "`sequential` names `N`"),
        ({"block": {"N": 4}, "sequential": True}, sp.ShapeError, "`sequential` is True"),
        ({"init": {"p": 0}}, sp.ShapeError, "`init` names `p`"),
        ({"init": {"x": 0}}, sp.RefTypeError, "`init` names `x`"),
        ({"init": 0}, sp.ShapeError, "`init` is 0"),
        ({"unchecked": {"speed"}}, sp.SafetyError, "`speed`"),
        ({"blocks": {"N": 4}}, sp.SafetyError, "no option `blocks`"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_given(options, error, phrase):
    with refused(error, phrase, at="sp.safe_kernel(double"):
        sp.safe_kernel(double, **options)


@pytest.mark.parametrize("value", [0.5, 300, -np.inf, "zero", None, np.zeros(3, np.int8)], ids=repr)
def test_an_init_that_the_ref_cannot_hold_is_refused(value):
    with refused(sp.RefTypeError, "the `init` of `o`", "int8"):
        sp.safe_kernel(double, block={"N": 4}, init={"o": value})(numbers(7, dtype=np.int8))


def test_replace_changes_the_named_blocks_and_leaves_the_original():
    shapes = []

    @sp.safe_kernel(block={"M": 2, "N": 4})
    def kernel(x: Float[In, "M N"], o: Float[Out, "M N"]):
        shapes.append(x.shape)
        o[...] = x[...]

    x = numbers(4, 8)
    for one in (kernel.replace(block={"N": 8}), kernel.replace(block={"M": None}), kernel):
        assert_close(one(x), x)
    assert shapes == [(2, 8), (4,), (2, 4)]


# In the body


@each_target
def test_a_ref_knows_its_block_and_its_real_part(target):
    @sp.safe_kernel(block={"M": 4, "N": 3}, init={"counts": 0})
    def kernel(x: Float[In, "M N"], shapes: Int32[Out, "M N"], counts: Int32[Out, "3"]):
        assert x.shape == (4, 3) and x.valid_shape[1] == 3 and sp.size("M") == 6 and sp.num_programs("M") == 2
        shapes[...] = 10 * x.valid_shape[0] + x.at[1:].valid_shape[0]
        counts[...] += jnp.stack([x.mask.sum(), (~x.mask).sum(), x.at[1:, 0].mask.sum()])

    shapes, counts = kernel.on(target)(numbers(6, 6))
    assert_close(shapes, np.repeat([43, 21], [4 * 6, 2 * 6]).reshape(6, 6))
    assert_close(counts, [36, 12, 8])


def test_an_unknown_axis_in_the_body_is_refused():
    @sp.safe_kernel(block={"N": 4})
    def kernel(x: Float[In, "N"], o: Float[Out, "N"]):
        o[...] = x[...] / sp.size("M")

    with refused(sp.ShapeError, "no axis 'M'", "`N`", at='sp.size("M")'):
        kernel(numbers(7))
    with refused(sp.ShapeError, "outside the body"):
        sp.index("N")


def test_a_beartype_helper_checks_the_kind_dtype_and_block_shape_of_a_ref():
    @jaxtyped(typechecker=beartype)
    def move(source: Float[In, "4"], to: Shaped[Out, "4"] | Shaped[Scratch, "4"]):
        to[...] = source[...]

    @beartype
    def read(source: In):
        return source[...]

    @sp.safe_kernel(block={"N": 4})
    def kernel(x: Num[In, "N"], o: Num[Out, "N"], *, backwards: bool = False):
        read(o if backwards else x)
        move(x, o)

    x = numbers(7)
    assert_close(kernel(x), x)
    with pytest.raises(BeartypeCallHintViolation, match="source"):
        kernel(x, backwards=True)
    for wrong, argument in ((kernel.replace(block={"N": 8}), x), (kernel, numbers(7, dtype=np.int32))):
        with pytest.raises(TypeError, match="source"):
            wrong(argument)


@sp.safe_kernel(block={"M": 8, "N": 128})
def bits(seed: Int[SmemIn, ""], o: UInt32[Out, "M N"], *, M: int = 250, N: int = 260):
    o[...] = sp.random_bits(seed[...], sp.index("M")[:, None], sp.index("N"))


def test_random_bits_depend_on_their_arguments_and_not_on_block_or_target():
    wanted = np.asarray(bits(-3))[:9, :130]
    for kernel in (bits.replace(block={"M": 3, "N": 7}), bits.on("tpu-interpret")):
        np.testing.assert_array_equal(kernel(-3, M=9, N=130), wanted)
    assert sp.random_bits(-3, 5, 77) == wanted[5, 77]


def test_random_bits_are_balanced_and_unrelated_to_their_neighbours():
    x, y = np.asarray(bits(0)), np.asarray(bits(1))
    for sample in (
        x,
        x ^ y,
        x[1:] ^ x[:-1],
        x[:, 1:] ^ x[:, :-1],
        x[1:] ^ y[:-1],
        (x[:, :250] ^ x[:, :250].T)[:99, 99:],
    ):
        ones = (sample.reshape(-1, 1) >> np.arange(32, dtype=np.uint32) & 1).mean(0)
        assert abs(ones - 0.5).max() < 5 * 0.5 / np.sqrt(sample.size)
    assert len(np.unique(x)) > x.size - 5  # by chance, 0.5 pairs collide


def test_random_bits_take_only_integers():
    with refused(sp.RefTypeError, "takes integers", "float32", at="0.5"):
        sp.random_bits(0, 0.5)


# Grid


def test_a_grid_puts_sequential_axes_last_and_feeds_a_pallas_call():
    grid = sp.Grid({"M": 6, "N": 10}, block={"N": 4, "M": 4}, sequential=("N",))
    assert (grid.shape, grid.dimension_semantics) == ((2, 3), ("parallel", "arbitrary"))

    def row_sum(x, o):
        o[...] = jnp.where(pl.program_id(1) == 0, 0, o[...]) + x[...].sum(1)

    out, x = jax.ShapeDtypeStruct((6,), np.float32), numbers(6, 10)
    call = sp.pallas_call(row_sum, out, grid=grid.shape, in_specs=[grid.spec("M N")], out_specs=grid.spec("M"))
    assert_close(call(x), x.sum(1))


@pytest.mark.parametrize(
    ("build", "phrase"),
    [
        (lambda: sp.Grid({"M": -1}), "`M` is -1"),
        (lambda: sp.Grid({"M": 4}, block={"N": 2}), "`block` names `N`"),
        (lambda: sp.Grid({"M": 4}, sequential=("M",)), "`sequential` names `M`"),
        (lambda: sp.Grid({"M": 4}).spec("M N"), "no axis `N`"),
    ],
)
def test_a_bad_grid_is_refused(build, phrase):
    with refused(sp.ShapeError, phrase, at="sp.Grid"):
        build()
