"""Asynchronous copies, semaphores and `emit_pipeline` in the CPU runtime."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TARGETS, assert_close, ints, numbers, refused
from jax import lax
from jax.experimental import pallas as raw_pallas
from jax.experimental.pallas import tpu as pltpu

import safepallas as pl
from safepallas import _jax
from safepallas.targets import Target

ANY, SCALARS = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)
X, TILE = numbers(32, 128), jax.ShapeDtypeStruct((8, 128), jnp.float32)
SCRATCH = [pltpu.VMEM((2, 8, 128), jnp.float32), pltpu.SemaphoreType.DMA((2,))]


def one_tile(body, *scalars):
    return pl.pallas_call(body, TILE, in_specs=[*[SCALARS] * len(scalars), ANY], scratch_shapes=SCRATCH)(*scalars, X)


def fetch(x, room, done, number, slot):
    return pltpu.make_async_copy(x.at[pl.ds(number * 8, 8)], room.at[slot], done.at[slot])


@pytest.mark.parametrize("target", TARGETS)
def test_a_step_may_wait_for_a_copy_that_an_earlier_one_started(target):
    def body(x, o, room, done):
        i = pl.program_id(0)
        pl.when(i == 0)(lambda: fetch(x, room, done, i, 0).start())
        pl.when(i < 3)(lambda: fetch(x, room, done, i + 1, (i + 1) % 2).start())
        fetch(x, room, done, i, i % 2).wait()
        o[...] = room[i % 2] * 2

    call = pl.pallas_call(
        body, X, grid=(4,), in_specs=[ANY], out_specs=pl.BlockSpec((8, 128), lambda i: (i, 0)), scratch_shapes=SCRATCH
    )
    assert_close(call.on(target)(X), 2 * X)


def test_one_wait_by_bytes_covers_several_copies():
    def body(x, o, room, done):
        for slot in range(2):
            pltpu.async_copy(x.at[pl.ds(slot * 16, 8)], room.at[slot], done.at[0])
        pltpu.make_async_copy(room, room, done.at[0]).wait()
        o[...] = room[0] + room[1]

    assert_close(one_tile(body), X[:8] + X[16:24])


def read_before_the_wait(x, o, room, done):
    fetch(x, room, done, 0, 0).start()
    o[...] = room[0]
    fetch(x, room, done, 0, 0).wait()


def overwrite_the_source(x, o, room, done):
    room[0] = jnp.zeros((8, 128))
    copy = pltpu.async_copy(room.at[0], o, done.at[0])
    room[0] = jnp.ones((8, 128))
    copy.wait()


def wait_for_one_of_two(x, o, room, done):
    first, second = (pltpu.async_copy(x.at[:8], room.at[slot], done.at[0]) for slot in range(2))
    first.wait()
    o[...] = room[0]
    second.wait()


def never_wait(x, o, room, done):
    fetch(x, room, done, 0, 0).start()
    o[...] = jnp.zeros_like(o)


def wait_on_the_wrong_semaphore(x, o, room, done):
    o[...] = jnp.zeros_like(o)
    fetch(x, room, done, 0, 1).wait()


def copy_past_the_end(x, o, room, done):
    pltpu.sync_copy(x.at[pl.ds(jnp.int32(7) * 4, 8)], o)


@pytest.mark.parametrize(
    ("body", "error", "phrase", "line"),
    [
        (read_before_the_wait, pl.RaceError, "`room` is read before the wait for a copy to it", "o[...] = room[0]"),
        (overwrite_the_source, pl.RaceError, "`room` is written before the wait for a copy from it", "jnp.ones"),
        (wait_for_one_of_two, pl.RaceError, "land in any order", "o[...] = room[0]"),
        (never_wait, pl.RaceError, "a copy on `done` is never waited for", ".start()"),
        (wait_on_the_wrong_semaphore, pl.RaceError, "waits for 4096 bytes", ".wait()"),
        (copy_past_the_end, pl.OutOfBoundsError, "rows 28:36", "sync_copy"),
    ],
)
def test_a_faulty_copy_is_refused_at_its_line(body, error, phrase, line):
    with refused(error, phrase, at=line):
        one_tile(body)


def test_a_wait_that_data_decides_is_checked_as_it_runs():
    def body(slot, x, o, room, done):
        for number in range(2):
            fetch(x, room, done, number, number).start()
        fetch(x, room, done, 0, 0).wait()
        o[...] = room[slot[0]]
        fetch(x, room, done, 1, 1).wait()

    assert_close(one_tile(body, jnp.array([0])), X[:8])
    with refused(pl.RaceError, "read before the wait", at="room[slot[0]]"):
        one_tile(body, jnp.array([1]))


def test_a_semaphore_counts_its_signals():
    def make(wanted):
        def body(o, flag):
            pl.semaphore_signal(flag, 3)
            o[...] = jnp.full(o.shape, pl.semaphore_read(flag), o.dtype)
            pl.semaphore_wait(flag, wanted)

        return pl.pallas_call(body, TILE, scratch_shapes=[pltpu.SemaphoreType.REGULAR])

    assert_close(make(3)(), np.full((8, 128), 3))
    with refused(pl.RaceError, "can never end", "waits for 4", "reach 3", at="semaphore_wait"):
        make(4)()


@pytest.mark.filterwarnings("ignore:pltpu.emit_pipeline:DeprecationWarning")
@pytest.mark.parametrize(("rows", "block"), [(32, 8), (20, 8), (20, 16), (45, 32)])
def test_emit_pipeline_is_right_on_every_shape(rows, block):
    blocks, x = pl.BlockSpec((block, 128), lambda i: (i, 0)), numbers(rows, 128)

    def body(x, o, total):
        def step(x, o):
            o[...] = 2 * x[...]
            total[...] += x[...].sum(0, keepdims=True)

        total[...] = jnp.zeros_like(total)
        pltpu.emit_pipeline(step, grid=(pl.cdiv(rows, block),), in_specs=[blocks], out_specs=[blocks])(x, o)

    call = pl.pallas_call(body, [x, x[:1]], in_specs=[ANY], out_specs=[ANY, pl.BlockSpec()])
    for target in TARGETS:
        doubled, total = call.on(target)(x)
        assert_close(doubled, 2 * x)
        assert_close(total, x.sum(0, keepdims=True), 1e-4)
    assert "tpu_custom_call" in call.lower(x, target="tpu").as_text()


@pytest.mark.parametrize("way", ["from", "to"])
def test_a_pipelined_block_may_not_be_left_with_a_copy_in_flight(way):
    def make(late):
        def body(x, o, done):
            i = pl.program_id(0)
            part = lambda ref: ref.at[pl.ds(i * 8, 8)]
            copy = pltpu.make_async_copy(*((x, part(o)) if way == "from" else (part(x), o)), done)
            pl.when(late & (i > 0))(copy.wait)
            copy.start()
            pl.when((not late) | (i == 3))(copy.wait)

        specs = [pl.BlockSpec((8, 128), lambda i: (i, 0)), ANY][:: 1 if way == "from" else -1]
        scratch = [pltpu.SemaphoreType.DMA]
        return pl.pallas_call(body, X, grid=4, in_specs=specs[:1], out_specs=specs[1], scratch_shapes=scratch)

    assert_close(make(late=False)(X), X)
    with refused(pl.RaceError, f"before the wait for a copy {way} it", "axis0=0", at="copy.start()"):
        make(late=True)(X)


def wait_for_one_reader_of_two(x, o, room, done):
    room[0] = jnp.zeros((8, 128))
    first, second = pltpu.async_copy(room.at[0], o, done.at[0]), pltpu.async_copy(room.at[0], room.at[1], done.at[1])
    second.wait()
    room[0] = jnp.ones((8, 128))
    first.wait()


def copy_onto_itself(x, o, room, done):
    room[0] = jnp.zeros((8, 128))
    pltpu.async_copy(room.at[0, :4], room.at[0, 2:6], done.at[0]).wait()
    o[...] = room[0]


def wait_in_the_next_scope(x, o, room, done):
    def step(i, scoped):
        copy = pltpu.make_async_copy(x.at[:8], o, scoped)
        lax.cond(i == 0, copy.start, copy.wait)

    pl.loop(0, 2)(lambda i: pl.run_scoped(partial(step, i), pltpu.SemaphoreType.DMA))


def leave_a_scope_in_flight(x, o, room, done):
    @pl.loop(0, 2)
    def _(i):
        pl.run_scoped(lambda local: pltpu.make_async_copy(x.at[:8], local.at[i], done.at[0]).start(), SCRATCH[0])

    pltpu.make_async_copy(room, room, done.at[0]).wait()
    o[...] = jnp.zeros_like(o)


@pytest.mark.parametrize(
    ("body", "phrase", "line"),
    [
        (wait_for_one_reader_of_two, "`room` is written before the wait for a copy from it", "jnp.ones"),
        (copy_onto_itself, "`room` is written before the wait for a copy from it", "2:6"),
        (wait_in_the_next_scope, "is never waited for", "copy.start"),
        (leave_a_scope_in_flight, "leaves the scope of `local`", ".start()"),
    ],
)
def test_each_copy_holds_its_memory_until_its_own_wait(body, phrase, line):
    with refused(pl.RaceError, phrase, at=line):
        one_tile(body)


def test_a_traced_size_must_fit_both_ends_of_a_copy():
    def body(sizes, x, o):
        o[...] = jnp.zeros_like(o)
        pltpu.sync_copy(x.at[pl.ds(0, sizes[0])], o.at[pl.ds(0, sizes[1])])

    call = pl.pallas_call(body, TILE, in_specs=[SCALARS, ANY])
    for size in (0, 3, 8):
        assert_close(call(ints(size, size), X), np.pad(X[:size], ((0, 8 - size), (0, 0))))
    for taken, given in ((12, 12), (-2, -2), (6, 3)):
        with refused(pl.OutOfBoundsError, f"{taken} in `x` and {given} in `o`", "room for 8", at="sync_copy"):
            call(ints(taken, given), X)


def test_a_copy_to_a_squeezed_block_lowers_where_raw_pallas_fails():
    def body(x, o):
        pltpu.sync_copy(x.at[pl.ds(pl.program_id(0) * 8, 8)], o)

    options = dict(grid=(4,), in_specs=[ANY], out_specs=pl.BlockSpec((None, 8, 128), lambda i: (i, 0, 0)))
    call = pl.pallas_call(body, X.reshape(4, 8, 128), **options)
    call.lower(X, target="tpu")
    assert_close(call.on("tpu-interpret")(X), X.reshape(4, 8, 128))
    raw = jax.jit(raw_pallas.pallas_call(body, X.reshape(4, 8, 128), **options))
    with _jax.detached(_jax.tpu_device(Target("tpu").tpu_chip)), pytest.raises(Exception, match="shape mismatch"):
        raw.trace(X).lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize("whole", ["input", "output"])
def test_an_alias_in_global_memory_may_not_be_read_behind_the_writes(whole):
    def make(block_of):
        def body(x, o, stage):
            rows = pl.ds(block_of(pl.program_id(0)) * 8, 8)
            pltpu.sync_copy(x.at[rows] if whole == "input" else x, stage)
            stage[...] += 1
            pltpu.sync_copy(stage, o if whole == "input" else o.at[rows])

        specs = [ANY, pl.BlockSpec((8, 128), lambda i: (i, 0))][:: 1 if whole == "input" else -1]
        options = dict(scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32)], input_output_aliases={0: 0})
        return pl.pallas_call(body, X, grid=(4,), in_specs=specs[:1], out_specs=specs[1], **options)

    assert_close(make(lambda i: i)(X), X + 1)
    with refused(pl.RaceError, "an earlier step has written `o`, its alias", "axis0=2", at="sync_copy(x"):
        make(lambda i: 3 - i)(X)
