"""Existing Pallas code, through `import safepallas as pl`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TARGETS, assert_close, emitted, equations, numbers, refused
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas import tpu as pltpu
from six_kernels import BENCHMARKS

import safepallas as pl

F32, I32 = jnp.float32, jnp.int32
Block, Shape = pl.BlockSpec, jax.ShapeDtypeStruct
ROWS, FIRST = Block((8, 128), lambda i: (i, 0)), Block((8, 128), lambda i: (0, 0))
SCALARS = Block(memory_space=pltpu.SMEM)


def copy(x, o):
    o[...] = x[...]


def semantics(*kinds):
    return pltpu.CompilerParams(dimension_semantics=kinds)


def is_right(call, arguments, wanted):
    """In our runtime and in JAX's TPU interpreter; and it lowers for TPU."""
    for target in TARGETS:
        assert_close(call.on(target)(*arguments), wanted, 1e-4)
    assert "tpu_custom_call" in call.lower(*arguments, target="tpu").as_text()


def test_every_public_name_of_pallas_is_forwarded():
    ours = {"pallas_call", "program_id", "num_programs"}
    names = [
        name
        for name in vars(pallas)
        if not name.startswith("_") and name not in {"tpu", "mosaic_gpu", "triton", "ops", "gpu"}
    ]
    assert len(names) > 30 and set(names) <= set(dir(pl))
    assert all(getattr(pl, name) is getattr(pallas, name) for name in names if name not in ours)


def test_a_removed_name_says_what_to_write():
    with pytest.raises(pl.SafetyError, match=r"no longer has `atomic_xchg`(.|\n)*swap\(ref, index, value\)"):
        pl.atomic_xchg  # noqa: B018
    assert not hasattr(pl, "Unblocked") and not hasattr(pl, "no_such_name")


def test_removed_loads_stores_and_atomics_work_on_raw_refs():
    def body(x, o):
        live = lax.broadcasted_iota(I32, (4, 128), 1) < 100
        pl.store(o, (slice(None), slice(None)), jnp.zeros((8, 128)))
        pl.store(o, (pl.ds(2, 4), slice(None)), pl.load(x, (pl.ds(0, 4), slice(None)), mask=live, other=7.0))
        pl.atomic_add(o, (0,), pl.dot(x[...], jnp.ones((128, 128)))[1])

    x, wanted = numbers(8, 128), np.zeros((8, 128))
    wanted[2:6], wanted[0] = np.where(np.arange(128) < 100, x[:4], 7), x[1].sum()
    is_right(pl.pallas_call(body, Shape((8, 128), F32)), [x], wanted)


@pytest.mark.parametrize(("interpret", "in_jax"), [(False, False), (True, False), (pltpu.InterpretParams(), True)])
def test_interpret_chooses_who_runs_it(interpret, in_jax):
    call = pl.pallas_call(copy, Shape((20, 128), F32), grid=(3,), in_specs=[ROWS], out_specs=ROWS, interpret=interpret)
    assert_close(call(x := numbers(20, 128)), x)
    assert ("pallas_call" in [eqn.primitive.name for eqn in equations(jax.make_jaxpr(call)(x).jaxpr)]) == in_jax


def test_operands_outputs_and_scratch_may_be_pytrees():
    def body(given, made, *, room):
        room[...] = given["a"][...] + given["b"][0][...]
        made["sum"][...], made["twice"][...] = room[...], 2 * room[...]

    x, shape = numbers(8, 128), Shape((8, 128), F32)
    call = pl.pallas_call(body, {"sum": shape, "twice": shape}, scratch_shapes={"room": pltpu.VMEM((8, 128), F32)})
    got = call({"a": x, "b": [2 * x], "c": None})
    assert_close(got["sum"], 3 * x)
    assert_close(got["twice"], 6 * x)


def test_squeezed_element_and_padded_dimensions():
    def body(x, o):
        o[...] = x[...].sum(0, keepdims=True)

    x = numbers(2, 22, 128)
    window = Block((None, pl.Element(8, (2, 0)), pl.Element(128)), lambda b, i: (b, i * 8, 0))
    call = pl.pallas_call(
        body,
        Shape((2, 3, 1, 128), F32),
        grid=(2, 3),
        in_specs=[window],
        out_specs=Block((None, pl.Squeezed(), 1, 128), lambda b, i: (b, i, 0, 0)),
    )
    is_right(call, [x], np.pad(x, ((0, 0), (2, 0), (0, 0))).reshape(2, 3, 8, 128).sum(2, keepdims=True))


def test_a_grid_size_may_be_traced():
    def body(x, o):
        o[...] = jnp.where(pl.program_id(0) == 0, 0, o[...]) + x[...] / pl.num_programs(0)

    mean = lambda count, x: pl.pallas_call(body, Shape((8, 128), F32), grid=(count,), in_specs=[ROWS], out_specs=FIRST)(
        x
    )
    x = numbers(32, 128)
    for count in (1, 3):
        assert_close(jax.jit(mean)(count, x), x[: 8 * count].reshape(count, 8, 128).mean(0))
    with refused(pl.OutOfBoundsError, "axis0=4", "`x`"):
        mean(jnp.int32(5), x)
    with refused(pl.CoverageError, "`o`"):
        mean(jnp.int32(0), x)


def test_a_table_that_no_index_map_reads_may_be_written_for_a_later_step():
    def body(count, o):
        count[0] += 2
        o[...] = jnp.full(o.shape, count[0])

    spec = pltpu.PrefetchScalarGridSpec(1, (3,), [], Block((8, 128), lambda i, _: (i, 0)))
    start = jnp.array([10])
    is_right(
        pl.pallas_call(body, Shape((24, 128), I32), grid_spec=spec),
        [start],
        np.repeat([12, 14, 16], 8)[:, None].repeat(128, 1),
    )
    assert start[0] == 10


def test_unwritten_lanes_may_be_stored_back_and_filled_on_a_later_visit():
    def body(x, o):
        o[...] = jnp.where(lax.broadcasted_iota(I32, o.shape, 0) // 4 == pl.program_id(0), x[...], o[...])

    x = numbers(16, 128)
    is_right(
        pl.pallas_call(body, Shape((8, 128), F32), grid=(2,), in_specs=[ROWS], out_specs=FIRST),
        [x],
        x[[0, 1, 2, 3, 12, 13, 14, 15]],
    )


def test_an_output_blocks_overhang_may_be_computed_in():
    def body(o):
        o[...] = jnp.ones_like(o)
        o[...] = jnp.broadcast_to(o[...].sum(0), o.shape)

    is_right(pl.pallas_call(body, Shape((5, 128), F32), grid=(1,), out_specs=ROWS), [], np.full((5, 128), 8))


def test_an_output_that_serves_as_scratch_is_not_a_race():
    def body(x, o, room):
        room[...] = 2 * x[...]
        o[...] = room[...]

    x = numbers(16, 128)
    call = pl.pallas_call(
        body,
        [Shape(x.shape, F32), Shape((8, 128), F32)],
        grid=(2,),
        in_specs=[ROWS],
        out_specs=[ROWS, FIRST],
        compiler_params=semantics("parallel"),
    )
    for target in TARGETS:
        assert_close(call.on(target)(x)[0], 2 * x)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize(
    "by_hand", [lambda x, live: jnp.where(live, x, 0), lambda x, live: x * live.astype(x.dtype), lambda x, live: x]
)
def test_a_sum_is_right_however_it_is_masked(by_hand, dtype):
    def body(x, o):
        live = pl.program_id(0) * 8 + lax.broadcasted_iota(I32, x.shape, 0) < 21
        o[...] = jnp.where(pl.program_id(0) == 0, 0, o[...]) + by_hand(x[...], live).sum(0, keepdims=True)

    x = numbers(21, 128, dtype=dtype)
    is_right(pl.pallas_call(body, Shape((1, 128), dtype), grid=(3,), in_specs=[ROWS]), [x], x.sum(0, keepdims=True))


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_kernel_that_masks_by_hand_is_right_and_gains_no_select(name):
    benchmark = BENCHMARKS[name]
    arrays = [numbers(*(size if size < 100 else 100 + size % 97 * 2 for size in shape)) for shape in benchmark.shapes]
    assert_close(benchmark.raw(pl.pallas_call, *arrays), np.asarray(benchmark.plain(*arrays)), 1e-4)
    ours = benchmark.raw(lambda *args, **options: functools.partial(emitted, pl.pallas_call(*args, **options)), *arrays)
    raw = jax.make_jaxpr(functools.partial(benchmark.raw, pallas.pallas_call))(*arrays)
    assert ours.count("select_n") == [eqn.primitive.name for eqn in equations(raw.jaxpr)].count("select_n")


def test_independent_axes_are_proved_and_others_left_in_order():
    def parallel(call, *arrays):
        return [
            axis.parallel for axis in pl.targets.Target("cpu").plan(call.prepared(arrays, {})[0].program).program.axes
        ]

    def running(x, o, total):
        total[...] = jnp.where(pl.program_id(0) == 0, 0, total[...]) + x[...]
        o[...] = total[...]

    assert BENCHMARKS["matmul"].raw(
        lambda *a, **k: functools.partial(parallel, pl.pallas_call(*a, **k)), *[numbers(200, 200)] * 2
    ) == [True, True, False]
    x = numbers(24, 128)
    call = pl.pallas_call(
        running, x, grid=(3,), in_specs=[ROWS], out_specs=ROWS, scratch_shapes=[pltpu.VMEM((8, 128), F32)]
    )
    assert parallel(call, x) == [False]
    is_right(call, [x], x.reshape(3, 8, 128).cumsum(0).reshape(x.shape))


def test_tpu_operations_on_values_and_refs():
    def body(x, o):
        def inner(room, small):
            small[0] = 3
            room[...] = pltpu.roll(pltpu.load(x), small[0], 1) + jnp.tile(x[:1], (8, 1))
            pltpu.store(o, pltpu.bitcast(pltpu.bitcast(room[...], jnp.int16), F32))

        pl.run_scoped(inner, pltpu.VMEM((8, 128), F32), pltpu.SMEM((1,), I32))

    x = numbers(8, 128)
    is_right(pl.pallas_call(body, x), [x], np.roll(x, 3, 1) + x[:1])


def test_a_reshaped_or_bitcast_ref_is_the_same_memory():
    def body(x, o):
        o[...] = jnp.zeros_like(o)
        o.reshape(2, 8, 128)[1] = x.bitcast(I32)[:8]

    x = numbers(16, 128)
    is_right(pl.pallas_call(body, Shape(x.shape, I32)), [x], np.concatenate([np.zeros((8, 128)), x[:8].view(np.int32)]))


def test_the_generator_is_seeded_and_moves_on():
    def body(seed, o):
        pltpu.prng_seed(seed[0], pl.program_id(0))
        o[:4], o[4:] = pltpu.stateful_uniform((4, 128)), pltpu.stateful_uniform((4, 128))

    call = pl.pallas_call(body, Shape((16, 128), F32), grid=(2,), in_specs=[SCALARS], out_specs=ROWS)
    first, again, other = (np.asarray(call(jnp.array([seed]))) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).mean() > 0.99
    assert len(np.unique(first)) > 2040 and abs(first.mean() - 0.5) < 0.03
    assert "tpu_custom_call" in call.lower(jnp.array([1]), target="tpu").as_text()


def test_a_pallas_key_is_an_operand():
    def body(key, o):
        o[...] = jax.random.uniform(jax.random.fold_in(key[...], pl.program_id(0)), o.shape)

    call = pl.pallas_call(body, Shape((16, 128), F32), grid=(2,), in_specs=[SCALARS], out_specs=ROWS)
    got = np.asarray(call(key := pltpu.to_pallas_key(jax.random.key(0))))
    assert len(np.unique(got)) > 2040 and abs(got.mean() - 0.5) < 0.03
    assert "tpu_custom_call" in call.lower(key, target="tpu").as_text()


def test_debug_check_is_checked():
    def body(x, o):
        pl.debug_check(x[0] > 0, "it must be positive")
        o[...] = jnp.full(o.shape, x[0])

    call = pl.pallas_call(body, Shape((8, 128), I32), in_specs=[SCALARS])
    assert call(jnp.array([3]))[0, 0] == 3
    with refused(pl.SafetyError, "it must be positive", at="pl.debug_check"):
        call(jnp.array([-3]))


def test_a_remote_copy_is_handed_to_jaxs_interpreter():
    def body(x, o, sent, received):
        pltpu.async_remote_copy(x, o, sent, received, device_id=(1 - lax.axis_index("d"),)).wait()

    swap = pl.pallas_call(body, Shape((8, 128), F32), scratch_shapes=[pltpu.SemaphoreType.DMA] * 2)
    mesh, x = jax.sharding.Mesh(jax.devices(), ("d",)), numbers(16, 128)
    got = jax.jit(jax.shard_map(swap, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=False))(x)
    assert_close(got, np.roll(x, 8, 0))


def store_to_a_value(x, o):
    block = x[...]
    block[0] = 1


def add_to_a_ref(x, o):
    o[...] = x + 1


def pass_a_ref_to_jnp(x, o):
    o[...] = jnp.exp(x)


def store_a_ref(x, o):
    o[...] = x


def store_ints(x, o):
    o[...] = x[...].astype(I32)


def store_too_few(x, o):
    o[...] = x[:4]


def slice_past_the_end(x, o):
    o[4:12] = x[...]


def window_past_the_end(x, o):
    o[pl.ds(4, 8)] = x[...]


def index_before_the_start(x, o):
    o[...] = x[...] + x[-9]


def traced_negative_index(x, o):
    o[...] = x[...] + x[pl.program_id(0) - 1]


def overrun_a_view(x, o):
    o[...] = x[...] + x.at[:2][pl.program_id(0) + 2]


def store_to_an_input(x, o):
    x[0] = o[0] = x[1]


@pytest.mark.parametrize(
    ("body", "error", "phrase", "line"),
    [
        (store_to_a_value, pl.RefTypeError, "`block` is a value, loaded from `x`", "block[0] = 1"),
        (add_to_a_ref, pl.RefTypeError, "[...]", "x + 1"),
        (pass_a_ref_to_jnp, pl.RefTypeError, "[...]", "jnp.exp(x)"),
        (store_a_ref, pl.RefTypeError, "[...]", "o[...] = x"),
        (store_ints, pl.RefTypeError, "astype", "astype(I32)"),
        (store_too_few, pl.ShapeError, "`o`", "x[:4]"),
        (slice_past_the_end, pl.OutOfBoundsError, "window is 4:12, and `o` has 8", "o[4:12]"),
        (window_past_the_end, pl.OutOfBoundsError, "`o`", "pl.ds(4, 8)"),
        (index_before_the_start, pl.OutOfBoundsError, "is -9, and `x` has 8", "x[-9]"),
        (traced_negative_index, pl.OutOfBoundsError, "is -1", "- 1]"),
        (overrun_a_view, pl.OutOfBoundsError, "this view of `x` covers 0:2", "x.at[:2]"),
        (store_to_an_input, pl.RefTypeError, "`x`, which is an input", "x[0] ="),
    ],
)
def test_misuse_is_refused_at_its_line(body, error, phrase, line):
    with refused(error, phrase, at=line):
        pl.pallas_call(body, Shape((8, 128), F32), grid=(1,))(numbers(8, 128))


def test_the_users_own_exception_passes_through():
    def body(x, o):
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine"):
        pl.pallas_call(body, Shape((8, 128), F32))(numbers(8, 128))


def test_an_index_map_that_returns_offsets_is_refused_at_the_map():
    offsets = Block((8, 128), lambda i: (i * 8, 0))
    with refused(pl.OutOfBoundsError, "axis0=1", "64:72", "block numbers, not element offsets", at="i * 8"):
        pl.pallas_call(copy, Shape((16, 128), F32), grid=(2,), in_specs=[offsets], out_specs=ROWS)(numbers(16, 128))


def test_a_grid_that_is_rounded_down_is_refused_unless_that_check_is_off():
    x, options = numbers(30, 128), dict(grid=(3,), in_specs=[ROWS], out_specs=ROWS)
    with refused(pl.CoverageError, "last 6", "pl.cdiv(30, 8)", at="pl.pallas_call"):
        pl.pallas_call(copy, Shape((24, 128), F32), **options)(x)
    assert_close(pl.pallas_call(copy, Shape((24, 128), F32), **options, unchecked={"coverage"})(x), x[:24])


def test_an_aliased_output_starts_as_its_input_and_keeps_unvisited_blocks():
    def body(_, o):
        o[...] += 1

    x, odd = numbers(28, 128), Block((8, 128), lambda i: (2 * i + 1, 0))
    call = pl.pallas_call(body, x, grid=(2,), in_specs=[odd], out_specs=odd, input_output_aliases={0: 0})
    is_right(call, [x], x + (np.arange(28) // 8 % 2)[:, None])


def test_a_table_that_an_index_map_reads_may_not_be_written():
    def body(order, x, o):
        order[1] = 0
        o[...] = x[...]

    spec = pltpu.PrefetchScalarGridSpec(
        1, (2,), [Block((8, 128), lambda i, t: (t[i], 0))], Block((8, 128), lambda i, t: (i, 0))
    )
    with refused(pl.RaceError, "`order`, a table that an index map reads", at="order[1] = 0"):
        pl.pallas_call(body, Shape((16, 128), F32), grid_spec=spec)(jnp.arange(2), numbers(16, 128))


def split_a_key_in_a_loop(key, o):
    def step(i, key):
        key, used = jax.random.split(key)
        o[i] = jax.random.uniform(used, (128,))
        return key

    lax.fori_loop(0, 8, step, key[...])


def test_an_ordinary_key_gives_jaxs_own_numbers():
    wanted, key = [], jax.random.key(0)
    got = pl.pallas_call(split_a_key_in_a_loop, Shape((8, 128), F32))(key)
    for _ in range(8):
        key, used = jax.random.split(key)
        wanted.append(jax.random.uniform(used, (128,)))
    assert_close(got, np.array(wanted))


def test_a_new_ref_is_local_memory():
    def body(x, o):
        local = jax.new_ref(x[...])
        local[0] = local[1]
        o[...] = local[...]

    is_right(pl.pallas_call(body, x := numbers(8, 128)), [x], x[[1, *range(1, 8)]])


def test_a_huge_index_into_a_strided_view_does_not_wrap_round():
    def body(i, x, o):
        o[...] = x.at[::4][i[0]]

    with refused(pl.OutOfBoundsError, at="x.at[::4]"):
        pl.pallas_call(body, Shape((128,), F32))(jnp.array([2**30 + 1]), numbers(20, 128))


def test_an_index_map_with_too_few_ids_is_refused():
    with refused(pl.ShapeError, "one id for each axis", at="pl.pallas_call"):
        pl.pallas_call(copy, Shape((8, 128), F32), grid=(1, 1), in_specs=[ROWS])(numbers(8, 128))


def test_stochastic_rounding_picks_each_neighbour_as_often_as_it_is_near():
    def body(x, bits, o):
        o[...] = pltpu.stochastic_round(x[...], bits[...], target_dtype=jnp.bfloat16)

    x = np.repeat(np.float32([[1], [1 + 2**-9], [-1 - 3 * 2**-9], [np.inf]]), 64, 1)
    bits = np.tile(np.arange(64, dtype=np.uint32) << 26, (4, 1))
    got = np.float32(pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, jnp.bfloat16))(x, bits))
    assert set(abs(got[:3]).ravel()) == {1, 1 + 2**-7}
    np.testing.assert_array_equal(got.mean(1), x[:, 0])


def test_a_parallel_axis_after_a_sequential_one_may_not_pass_data():
    def apart(x, o, sums):
        j = pl.program_id(1)
        sums[j] = jnp.where(pl.program_id(0) == 0, 0, sums[j]) + x[...]
        o[...] = sums[j]

    def shared(x, o, sums):
        pl.when(pl.program_id(1) == 0)(lambda: copy(x, sums.at[0]))
        o[...] = sums[0]

    x, spec = numbers(16, 256), Block((8, 128), lambda i, j: (i, j))
    options = dict(grid=(2, 2), in_specs=[spec], out_specs=spec, scratch_shapes=[pltpu.VMEM((2, 8, 128), F32)])
    make = functools.partial(pl.pallas_call, compiler_params=semantics("arbitrary", "parallel"), **options)
    is_right(make(apart, x), [x], x.reshape(2, 8, 256).cumsum(0).reshape(x.shape))
    with refused(pl.RaceError, "pass data to each other through `sums`", "along axis1", at="sums[0]"):
        make(shared, x)(x)


def test_keys_are_operands_like_any_other():
    def body(keys, o):
        o[...] = jax.random.uniform(keys[pl.program_id(0)], o.shape)

    keys = jax.random.split(jax.random.key(0), 2)
    wanted = np.concatenate([jax.random.uniform(key, (8, 128)) for key in keys])[:13]
    is_right(pl.pallas_call(body, wanted, grid=2, out_specs=ROWS), [keys], wanted)


def test_run_state_is_checked_and_lowers():
    def body(x, o):
        o[...] = pl.run_state(lambda total: total.__setitem__(..., total[...] + 1))(x[...].sum(0, keepdims=True))

    x = numbers(5, 128)
    is_right(pl.pallas_call(body, x[:1], grid=1, in_specs=[ROWS]), [x], x.sum(0, keepdims=True) + 1)


def test_tritons_atomics_skip_absent_lanes():
    triton = pytest.importorskip("jax.experimental.pallas.triton")

    def body(x, _, o):
        triton.atomic_max(o, ..., x[...].max(0, keepdims=True))

    x, least = numbers(20, 128), np.full((1, 128), -np.inf, F32)
    call = pl.pallas_call(body, least, grid=3, in_specs=[ROWS, Block()], input_output_aliases={1: 0})
    is_right(call, [x, least], x.max(0, keepdims=True))


@pytest.mark.parametrize(
    ("body", "error", "text"),
    [
        (lambda x: None, pl.ShapeError, "one ref for each input, output and scratch"),
        (lambda x, o: x[...], pl.RefTypeError, "Store the result"),
        (lambda x, o: pltpu.sync_copy(x.at[:4], o), pl.ShapeError, "(4, 128)"),
        (lambda x, o: pl.when(x[...] > 0)(lambda: copy(x, o)), pl.ShapeError, "jnp.where"),
    ],
)
def test_what_jax_refuses_in_a_body_is_a_safety_error(body, error, text):
    with refused(error, text):
        pl.pallas_call(body, x := numbers(8, 128))(x)


def test_a_copy_does_not_cast():
    with refused(pl.RefTypeError, "holds float32, and this copies int32", at="sync_copy"):
        pl.pallas_call(lambda x, o: pltpu.sync_copy(x, o), numbers(8, 128))(numbers(8, 128, dtype=np.int32))


def test_an_aliased_input_may_be_read_ahead_of_the_writes_but_not_behind():
    def shift(by):
        spec = Block((8, 128), lambda i: (jnp.clip(i + by, 0, 3), 0))
        return pl.pallas_call(copy, x, grid=4, in_specs=[spec], out_specs=ROWS, input_output_aliases={0: 0})

    x = numbers(32, 128)
    is_right(shift(1), [x], np.concatenate([x[8:], x[24:]]))
    with refused(
        pl.RaceError, "an earlier step has written `o`, its alias", "axis0=2", "`x[8:16, 0:128]`", at="x[...]"
    ):
        shift(-1)(x)


def test_a_parallel_axis_after_a_sequential_one_may_not_share_global_memory():
    def make(*kinds):
        def body(x, o):
            pltpu.sync_copy(x, o.at[pl.ds(pl.program_id(0) * 8, 8)])

        specs = dict(in_specs=[Block((8, 128), lambda i, j: (i, j))], out_specs=Block(memory_space=pl.ANY))
        return pl.pallas_call(body, x[:, :128], grid=(2, 2), compiler_params=semantics(*kinds), **specs)

    x = numbers(16, 256)
    assert_close(make("arbitrary", "arbitrary")(x), x[:, 128:])
    with refused(pl.RaceError, "overlap in a write to `o`"):
        make("arbitrary", "parallel")(x)


def test_a_call_is_traced_again_for_another_matmul_precision():
    def square(x, o):
        o[...] = x[...] @ x[...]

    call = pl.pallas_call(square, x := numbers(128, 128)).on("tpu")
    assert "HIGHEST" not in str(jax.make_jaxpr(call)(x))
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in str(jax.make_jaxpr(call)(x))


@pytest.mark.parametrize("n", [11, 27])
def test_the_block_before_each_one_need_not_reach_the_tail(n):
    def difference(before, x, o):
        last = jnp.where(pl.program_id(0) == 0, 0, before[7:])
        o[...] = x[...] - jnp.concatenate([last, x[:7]])

    x, own = numbers(n), pl.BlockSpec((8,), lambda i: (i,))
    specs = [pl.BlockSpec((8,), lambda i: (jnp.maximum(i - 1, 0),)), own]
    call = pl.pallas_call(difference, x, grid=(pl.cdiv(n, 8),), in_specs=specs, out_specs=own)
    assert_close(call(x, x), np.diff(x, prepend=0))


def test_an_alias_that_a_table_places_is_checked_as_it_runs():
    specs = [Block((8, 128), lambda i, table, row=row: (table[row, i], 0)) for row in range(2)]
    grid_spec = pltpu.PrefetchScalarGridSpec(1, (2,), specs[:1], specs[1])
    x = numbers(32, 128)
    call = pl.pallas_call(lambda table, x, o: copy(x, o), x, grid_spec=grid_spec, input_output_aliases={1: 0})
    assert_close(call(np.array([[2, 3], [1, 2]], np.int32), x), x.reshape(4, 8, 128)[[0, 2, 3, 3]].reshape(32, 128))
    with refused(pl.RaceError, "an earlier step has written `o`, its alias", "axis0=1"):
        call(np.array([[0, 1], [1, 2]], np.int32), x)


def test_steps_that_read_an_alias_ahead_of_its_writes_stay_in_order():
    x, ahead = numbers(32, 128), Block((8, 128), lambda i: (i + 1, 0))
    call = pl.pallas_call(copy, x, grid=3, in_specs=[ahead], out_specs=ROWS, input_output_aliases={0: 0})
    text = str(jax.make_jaxpr(call.on("tpu"))(x))
    assert "dimension_semantics=('arbitrary',)" in text


def test_a_where_that_absent_rows_decide_does_not_spoil_the_real_ones():
    def second_largest(x, o):
        columns = jax.lax.broadcasted_iota(jnp.int32, x.shape, 1)
        o[...] = jnp.where(columns == x[...].argmax(1, keepdims=True), -jnp.inf, x[...]).max(1, keepdims=True)

    x, column = numbers(13, 100), Block((8, 1), lambda i: (i, 0))
    call = pl.pallas_call(second_largest, x[:, :1], grid=2, in_specs=[ROWS], out_specs=column)
    assert_close(call(x), np.sort(x)[:, -2:-1])


def test_vmap_over_a_grid_size_takes_numpy_operands():
    def cleared(blocks, x):
        clear = lambda x, o: o.__setitem__(..., jnp.zeros_like(o))
        return pl.pallas_call(clear, x, grid=(blocks,), in_specs=[ROWS], out_specs=ROWS, input_output_aliases={0: 0})(x)

    x, blocks = numbers(2, 24, 128), np.array([1, 2], np.int32)
    assert_close(jax.vmap(cleared)(blocks, x), x * (np.arange(24) >= 8 * blocks[:, None])[..., None])


@pytest.mark.parametrize("target", TARGETS)
def test_integers_times_a_mask_are_zero_in_the_padding(target):
    def zero_padded(x, o, top):
        o[...] = x[...] * (lax.broadcasted_iota(I32, (8, 1), 0) + 8 * pl.program_id(0) < 21)
        top[...] = jnp.broadcast_to(o[...].max(0), top.shape)

    x, out = numbers(21, 128, dtype=np.int32), Shape((24, 128), I32)
    got = pl.pallas_call(zero_padded, [out, out], grid=(3,), in_specs=[ROWS], out_specs=[ROWS, ROWS]).on(target)(x)
    wanted = np.pad(x, [(0, 3), (0, 0)])
    assert_close(got[0], wanted)
    assert_close(got[1], wanted.reshape(3, 8, 128).max(1).repeat(8, 0))
