"""Kernels under JAX's transformations, by both ways in."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, numbers, refused
from jax import P, lax
from jaxtyping import Float, Float32, Int
from kernels import CASES

import safepallas as sp
from safepallas import GmemIn, GmemOut, In, InOut, Out, SmemIn

DEVICES = ("tpu", "gpu")
every_target = pytest.mark.parametrize("target", ["cpu", *(f"{device}-interpret" for device in DEVICES)])
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
MESH = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))


@sp.safe_kernel(block={"M": 8, "N": 128}, init={"o": 0})
def typed_matvec(a: Float[In, "M N"], v: Float[In, "N"], o: Float[Out, "M"]):
    o[...] += (a[...] * v[...]).sum(1)


def raw_matvec(rows=11, columns=130, dtype=np.float32):
    def body(a, v, o):
        @sp.when(sp.program_id(1) == 0)
        def _():
            o[...] = jnp.zeros_like(o)

        o[...] += (a[...] * v[...]).sum(1)

    grid = sp.Grid({"M": rows, "N": columns}, {"M": 8, "N": 128}, sequential=["N"])
    specs = {"in_specs": [grid.spec("M N"), grid.spec("N")], "out_specs": grid.spec("M")}
    return sp.pallas_call(body, jax.ShapeDtypeStruct((rows,), dtype), grid=grid.shape, **specs)


@sp.safe_kernel(block={"I": None})
def typed_take(rows: Int[SmemIn, "I"], table: Float[In, "R D"], o: Float[Out, "I D"]):
    o[...] = table[rows[sp.program_id("I")]]


def _take(rows, table, o):
    o[...] = table[rows[sp.program_id(0)]]


raw_take = sp.pallas_call(
    _take,
    jax.ShapeDtypeStruct((3, 128), np.float32),
    grid=(3,),
    in_specs=[sp.BlockSpec(memory_space=jax.experimental.pallas.tpu.SMEM), sp.BlockSpec()],
    out_specs=sp.BlockSpec((None, 128), lambda i: (i, 0)),
)
both_matvecs = pytest.mark.parametrize("matvec", [typed_matvec, raw_matvec()], ids=["typed", "pallas_call"])
both_takes = pytest.mark.parametrize("take", [typed_take, raw_take], ids=["typed", "pallas_call"])
A, V, TABLE = numbers(11, 130), numbers(130), numbers(8, 128)
GOOD, BAD = np.int32([[0, 7, 3], [2, 2, 5]]), np.int32([[0, 7, 3], [2, 8, 5]])


def sharded(function, in_specs=None, mesh=MESH):
    """Each of two devices gets one element of the leading axis."""

    def one(*arguments):
        own = [x if spec == P() else x[0] for x, spec in zip(arguments, in_specs or [None] * len(arguments))]
        return jax.tree.map(lambda x: x[None], function(*own))

    return jax.shard_map(one, mesh=mesh, in_specs=in_specs or P("d"), out_specs=P("d"))


def two_calls(case):
    calls = [case.arguments(case.sizes("ragged"), seed) for seed in range(2)]
    return calls, [np.stack(both) for both in zip(*calls)]


def check_each(case, got, calls):
    for number, arguments in enumerate(calls):
        case.check(jax.tree.map(lambda x, number=number: np.asarray(x)[number], got), arguments)


# The conformance kernels


@each_case
def test_is_right_under_jit_of_vmap(case):
    calls, stacked = two_calls(case)
    check_each(case, jax.jit(jax.vmap(case.kernel))(*stacked), calls)


@each_case
def test_is_right_under_shard_map(case):
    calls, stacked = two_calls(case)
    check_each(case, jax.jit(sharded(case.kernel))(*stacked), calls)


@each_case
@pytest.mark.parametrize("device", DEVICES)
def test_vmapped_lowers_to_one_call(case, device):
    platform, call = {"tpu": ("tpu", "@tpu_custom_call"), "gpu": ("cuda", "@mosaic_gpu")}[device]
    traced = jax.jit(jax.vmap(case.kernel)).trace(*two_calls(case)[1])
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count(call) == 1 and "stablehlo.while" not in text


# vmap


@every_target
@both_matvecs
def test_nested_vmap_takes_any_axes(matvec, target):
    a, v = numbers(11, 2, 130), numbers(130, 3)
    mapped = jax.vmap(jax.vmap(matvec.on(target), (1, None)), (None, 1), out_axes=2)
    assert_close(jax.jit(mapped)(a, v), np.einsum("mbn,nc->bmc", a, v), 1e-4)


@both_matvecs
def test_vmap_works_outside_jit_and_over_nothing(matvec):
    mapped = jax.vmap(matvec, (None, 0))
    assert_close(mapped(A, numbers(2, 130)), numbers(2, 130) @ A.T, 1e-4)
    assert mapped(A, np.zeros((0, 130), np.float32)).shape == (0, 11)


@every_target
def test_vmap_gives_each_element_its_own_copy_of_a_shared_in_out(target):
    @sp.safe_kernel(block={"N": 128})
    def add(x: Float[In, "N"], y: Float[InOut, "N"]):
        y[...] += x[...]

    assert_close(jax.vmap(add.on(target), (0, None))(numbers(3, 130), V), numbers(3, 130) + V)


@every_target
def test_vmap_covers_tables_windows_steps_and_global_refs(target):
    @sp.safe_kernel(
        block={"J": None},
        window={"x": {"R": lambda J, rows: rows[J]}},
        steps={"J": lambda count: (0, count)},
        init={"o": 0},
    )
    def bag(
        count: Int[SmemIn, ""],
        rows: Int[SmemIn, "J"],
        x: Float[In, "R D"],
        weights: Float[GmemIn, "J D"],
        o: Float[Out, "D"],
        hits: Float32[GmemOut, "R D"],
    ):
        o[...] += x[...] * weights[sp.program_id("J")]
        hits.at[rows[sp.program_id("J")]].atomic_add(1.0)

    counts, weights = np.int32([3, 2]), numbers(2, 3, 128)
    mapped = jax.vmap(bag.replace(init={"o": 0, "hits": 0}).on(target), (0, 0, None, 0))
    sums, hits = mapped(counts, GOOD, TABLE, weights)
    assert_close(sums, [(TABLE[rows[:n]] * w[:n]).sum(0) for n, rows, w in zip(counts, GOOD, weights)])
    assert_close(hits[:, :, 0], [np.bincount(rows[:n], minlength=8) for n, rows in zip(counts, GOOD)])


def test_vmap_gives_each_element_its_own_traced_grid():
    def body(x, o):
        o[...] = jnp.where(sp.program_id(0) == 0, 0, o[...]) + x[...]

    def repeated(count, x):
        return sp.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(count,))(x)

    assert_close(jax.jit(jax.vmap(repeated, (0, None)))(np.int32([1, 3]), V), [V, 3 * V])


@pytest.mark.parametrize("target", ["cpu", "tpu-interpret"])
def test_vmap_gives_each_element_its_own_copy_of_a_table_that_is_written(target):
    def body(seen, x, o):
        seen[0] += 1
        o.at[...].set(jnp.where(sp.program_id(0) == 0, 0, o[...]))
        sp.atomic_add(o, x[...] * seen[0])

    spec = jax.experimental.pallas.tpu.PrefetchScalarGridSpec(1, grid=(2,))
    call = sp.pallas_call(body, jax.ShapeDtypeStruct((130,), np.float32), grid_spec=spec).on(target)
    assert_close(jax.vmap(call, (None, 0))(np.int32([0]), numbers(2, 130)), 3 * numbers(2, 130))


# Faults

TRANSFORMS = {
    "jit": lambda take: jax.jit(lambda rows: jnp.stack([take(one, TABLE) for one in rows])),
    "vmap": lambda take: jax.jit(jax.vmap(lambda rows: take(rows, TABLE))),
    "scan": lambda take: jax.jit(lambda rows: lax.map(lambda one: take(one, TABLE), rows)),
    "shard_map": lambda take: jax.jit(sharded(lambda rows: take(rows, TABLE))),
}


def assert_reports_bad_rows(run):
    assert_close(run(GOOD), TABLE[GOOD])
    # JAX raises its runtime error on a first call, and ValueError from the cached path that later calls take.
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"OutOfBoundsError: .*`table`") as caught:
        jax.block_until_ready(run(BAD))
    assert "o[...] = table[rows[" in str(caught.value)


def assert_reports_only_bad_rows(run):
    assert_reports_bad_rows(run)
    assert_close(run(GOOD), TABLE[GOOD])


@every_target
@both_takes
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_fault_in_one_element_is_reported_and_good_data_trips_none(name, take, target):
    run = TRANSFORMS[name](take.on(target))
    if name == "shard_map" and target != "cpu":
        # JAX's interpreters order their callbacks by a token. A failure on several devices spoils it for that thread.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(assert_reports_bad_rows, run).result()
        assert_close(run(GOOD), TABLE[GOOD])
    else:
        assert_reports_only_bad_rows(run)


@both_takes
def test_a_fault_in_one_shard_is_reported_before_a_collective(take):
    assert_reports_only_bad_rows(
        jax.jit(sharded(lambda rows: take(rows, TABLE) + 0 * lax.psum(take(rows, TABLE), "d")))
    )


def test_a_fault_is_reported_where_jit_partitions_the_arguments():
    run = TRANSFORMS["vmap"](typed_take)
    assert_reports_only_bad_rows(lambda rows: run(jax.device_put(rows, jax.NamedSharding(MESH, P("d")))))


def test_a_fault_is_reported_where_only_some_mesh_axes_are_manual():
    mesh = jax.make_mesh((2, 1), ("d", "e"), (jax.sharding.AxisType.Auto,) * 2)
    one = lambda rows: typed_take(rows[0], TABLE)[None]
    run = jax.shard_map(one, mesh=mesh, in_specs=P("d"), out_specs=P("d"), axis_names={"d"})
    assert_reports_only_bad_rows(jax.jit(run))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["bare", "jitted"])
def test_a_checked_kernel_may_run_on_only_one_shard(wrap):
    take = wrap(typed_take)

    def one(rows):
        first = take(rows, TABLE)
        return lax.cond(lax.axis_index("d") == 0, lambda: take(rows, TABLE), lambda: first)

    assert_close(jax.jit(sharded(one))(GOOD), TABLE[GOOD])


def test_a_shard_that_may_fail_alone_logs_its_fault(caplog):
    assert_reports_only_bad_rows(jax.jit(sharded(jax.jit(lambda rows: typed_take(rows, TABLE)))))
    assert "OutOfBoundsError: this index is outside `table`." in caplog.text


def test_a_fault_under_eager_vmap_names_the_element():
    with refused(sp.OutOfBoundsError, "vmap=1, I=1", at="table[rows["):
        jax.vmap(typed_take, (0, None))(BAD, TABLE)


def test_a_branch_that_is_not_taken_trips_no_fault():
    run = jax.jit(lambda rows: lax.cond(rows.max() < 8, lambda: typed_take(rows, TABLE), lambda: jnp.zeros((3, 128))))
    assert not run(BAD[1]).any()


def test_a_fault_that_tracing_finds_keeps_its_class_under_every_transform():
    with refused(sp.ShapeError, "axis `N`"):
        jax.jit(sharded(jax.vmap(typed_matvec)))(numbers(2, 3, 11, 130), numbers(2, 3, 129))


# shard_map


@every_target
@both_matvecs
def test_shard_map_mixes_varying_and_replicated_arguments(matvec, target):
    run = sharded(matvec.on(target), (P(), P("d")))
    assert_close(jax.jit(run)(A, numbers(2, 130)), numbers(2, 130) @ A.T, 1e-4)


@both_matvecs
def test_shard_map_knows_which_results_vary(matvec):
    assert_close(jax.shard_map(matvec, mesh=MESH, in_specs=P(), out_specs=P())(A, V), A @ V, 1e-4)
    with pytest.raises(ValueError, match="replicat"):
        jax.shard_map(matvec, mesh=MESH, in_specs=(P(), P("d")), out_specs=P())(A, numbers(260))


@both_matvecs
def test_vmap_works_inside_shard_map_over_an_explicit_mesh(matvec):
    mesh, v = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,)), numbers(2, 3, 130)
    with jax.set_mesh(mesh):
        run = sharded(jax.vmap(matvec, (None, 0)), (P(), P("d")), mesh)
        assert_close(jax.jit(run)(A, jax.device_put(v, P("d"))), v @ A.T, 1e-4)


@both_matvecs
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_explicitly_sharded_arguments_give_the_whole_answer(matvec, transform):
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))):
        assert_close(transform(matvec)(jax.device_put(A, P(None, "d")), V), A @ V, 1e-4)
        v = jax.device_put(numbers(2, 130), P("d"))
        assert_close(transform(jax.vmap(matvec, (None, 0)))(A, v), numbers(2, 130) @ A.T, 1e-4)


@both_takes
@pytest.mark.parametrize("device", DEVICES)
def test_shard_map_lowers_for_devices(take, device):
    traced = jax.jit(sharded(lambda rows: take(rows, TABLE))).trace(GOOD)
    text = traced.lower(lowering_platforms=({"gpu": "cuda"}.get(device, device),)).as_text()
    assert {"tpu": "@tpu_custom_call", "gpu": "@mosaic_gpu"}[device] in text and "callback" not in text


# The rest


@every_target
def test_a_donated_argument_is_consumed(target):
    x, y = numbers(5, 19), jnp.ones((5, 19))
    assert_close(jax.jit(CASES["in_place"].kernel.on(target), donate_argnums=1)(x, y), 1 + np.tanh(x))
    assert y.is_deleted()


@both_matvecs
@pytest.mark.parametrize("target", ["cpu", *DEVICES])
def test_eval_shape_needs_no_device(matvec, target):
    result = jax.eval_shape(matvec.on(target), A, V)
    assert (result.shape, result.dtype) == ((11,), np.float32)


@both_takes
def test_an_export_for_every_platform_runs_on_this_one(take):
    platforms = ["cpu", "tpu", "cuda"]
    exported = jax.export.export(jax.jit(take), platforms=platforms)(GOOD[0], TABLE)
    assert "tpu_custom_call" in exported.mlir_module()
    assert_close(exported.call(GOOD[0], TABLE), TABLE[GOOD[0]])


@both_matvecs
def test_symbolic_sizes_are_refused_by_name(matvec):
    a = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 130"), np.float32)
    with refused(sp.ShapeError, "symbolic", "rows", at="jax.export.export"):
        jax.export.export(jax.jit(matvec))(a, V)


def test_a_symbolic_batch_is_exported_through_vmap():
    v = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 130"), np.float32)
    exported = jax.export.export(jax.jit(jax.vmap(typed_matvec, (None, 0))))(A, v)
    assert_close(exported.call(A, numbers(3, 130)), numbers(3, 130) @ A.T, 1e-4)


@pytest.fixture
def x64():
    """`jax.enable_x64` holds for one thread, and the interpreters' callbacks run on others."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@every_target
@both_takes
def test_32_bit_kernels_work_in_x64_mode(take, target, x64):
    assert_reports_only_bad_rows(TRANSFORMS["vmap"](take.on(target)))


@pytest.mark.parametrize("matvec", [typed_matvec, raw_matvec(dtype=np.float64)], ids=["typed", "pallas_call"])
@pytest.mark.parametrize("target", ["cpu", "gpu-interpret"])
def test_64_bit_kernels_keep_their_precision(matvec, target, x64):
    a, v = numbers(11, 130, dtype=np.float64), numbers(2, 130, dtype=np.float64)
    assert_close(jax.jit(jax.vmap(matvec.on(target), (None, 0)))(a, v), v @ a.T, 1e-13)


@both_matvecs
def test_grad_of_a_bare_kernel_says_how_to_add_one(matvec):
    with refused(sp.SafetyError, "no derivative", "jax.custom_vjp"):
        jax.grad(lambda v: matvec(A, v).sum())(V)


@every_target
def test_jvp_of_a_pallas_call_is_masked_as_the_call_is(target):
    matvec, da, dv = raw_matvec().on(target), numbers(*A.shape, seed=1), numbers(*V.shape, seed=2)
    value, tangent = jax.jvp(matvec, (A, V), (da, dv))
    assert_close(value, A @ V, 1e-4)
    assert_close(tangent, da @ V + A @ dv, 1e-4)


def test_jvp_of_a_pallas_call_composes_with_other_transforms():
    matvec, many = raw_matvec(), numbers(2, *V.shape)
    assert_close(jax.jacfwd(jax.jit(matvec), 1)(A, V), A)
    assert_close(jax.jvp(jax.vmap(lambda v: matvec(A, v)), (many,), (many,))[1], many @ A.T, 1e-4)
    slope = lambda s: jax.jvp(lambda s: matvec(s * A, s * V), (s,), (1.0,))[1]
    assert_close(jax.jvp(slope, (3.0,), (1.0,))[1], 2 * A @ V, 1e-4)


def test_jvp_keeps_stop_gradient_and_real_counts_and_passes_over_int_outputs():
    def body(x, means, places):
        means[...] = (x[...] * lax.stop_gradient(x[...])).mean(1)
        places[...] = x[...].argmax(1).astype(np.int32)

    results = [jax.ShapeDtypeStruct(A.shape[:1], dtype) for dtype in (np.float32, np.int32)]
    call = sp.pallas_call(body, results, grid=(1,), in_specs=[sp.BlockSpec((len(A), 256), lambda i: (0, 0))])
    (_, places), (tangent, _) = jax.jvp(call, (A,), (np.ones_like(A),))
    assert_close(tangent, A.mean(1))
    assert_close(places, A.argmax(1))


def test_jvp_is_refused_where_pallas_has_none():
    def double(x, o):
        o[...] = 2 * x[...]

    for call in (sp.pallas_call(double, V, input_output_aliases={0: 0}), lambda v: typed_matvec(A, v)):
        with refused(sp.SafetyError, "no derivative"):
            jax.jvp(call, (V,), (V,))


def test_grad_passes_a_kernel_whose_arguments_it_does_not_vary():
    assert_close(jax.grad(lambda s: (s * typed_matvec(A, V)).sum())(1.0), (A @ V).sum(), 1e-4)


@pytest.mark.parametrize(
    ("target", "wrap"),
    [("cpu", jax.checkpoint), *((f"{device}-interpret", lambda f: f) for device in DEVICES)],
)
@both_matvecs
def test_kernels_work_inside_custom_vjp(matvec, target, wrap):
    product = jax.custom_vjp(functools.partial(matvec.on(target), A))
    product.defvjp(lambda v: (product(v), None), lambda _, g: (typed_matvec.on(target)(A.T, g),))
    v = numbers(2, 130)
    gradient = jax.jit(jax.vmap(jax.grad(wrap(lambda v: (product(v) ** 2).sum() / 2))))(v)
    assert_close(gradient, v @ A.T @ A, 1e-4)
