"""`window=`: blocks that are placed by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TARGETS, assert_close, assert_everywhere, emitted, ints, numbers, refused
from jaxtyping import Float, Int, Int32

import safepallas as sp
from safepallas import In, InOut, Out, Scratch, SmemIn

each_target = pytest.mark.parametrize("target", TARGETS)


# An index


@sp.safe_kernel(block={"T": None}, window={"x": {"V": lambda T, ids: ids[T]}})
def take(x: Float[In, "V D"], ids: Int[SmemIn, "T"], o: Float[Out, "T D"]):
    o[...] = x[...]


def test_an_index_from_a_table_picks_a_row_and_drops_its_dimension():
    x, ids = numbers(5, 7), ints(4, 0, 4, 2)
    assert_everywhere(take, (x, ids), x[ids])


def test_a_window_is_pipelined_on_tpu_rather_than_copied():
    names = emitted(take, numbers(5, 128), ints(4, 0))
    assert names.count("pallas_call") == 1 and not {"dma_start", "gather"} & set(names)


@each_target
@pytest.mark.parametrize("bad", [5, -1, 2**31 - 1, -(2**31)])
def test_a_bad_entry_is_named_with_its_table_position_and_value(target, bad):
    with refused(sp.OutOfBoundsError, "`x`", "T=2", "`ids[2]`", f"holds {bad}", at="lambda T, ids"):
        take.on(target)(numbers(5, 7), ints(4, 0, bad, 2))


def test_a_bad_entry_under_jit_has_the_same_text_and_the_next_call_works():
    x, jitted = numbers(5, 7), jax.jit(take)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"`ids\[1\]`, which holds 9"):
        jitted(x, ints(4, 9)).block_until_ready()
    assert_close(jitted(x, ints(4, 1)), x[[4, 1]])


def test_tables_are_mapped_by_vmap():
    x, ids = numbers(5, 7), ints(4, 0, 1, 2, 3, 3).reshape(2, 3)
    assert_close(jax.vmap(take, (None, 0))(x, ids), x[ids])


def test_an_index_from_two_tables_names_both_entries():
    @sp.safe_kernel(block={"T": None}, window={"x": {"V": lambda T, base, ids: base + ids[T]}})
    def kernel(x: Float[In, "V D"], base: Int[SmemIn, ""], ids: Int[SmemIn, "T"], o: Float[Out, "T D"]):
        o[...] = x[...]

    with refused(sp.OutOfBoundsError, "`base`, which holds 2", "`ids[1]`, which holds 3"):
        kernel(numbers(5, 7), 2, ints(0, 3))


def test_reading_past_a_table_is_out_of_bounds():
    with refused(sp.OutOfBoundsError, "`ids`", "T=2", at="ids[T + 1]"):
        take.replace(window={"x": {"V": lambda T, ids: ids[T + 1]}})(numbers(5, 7), ints(0, 1, 2))


def test_an_index_from_program_ids_is_checked_while_tracing():
    with refused(sp.OutOfBoundsError, "`x`", "T=3", at="2 * T"):
        jax.eval_shape(take.replace(window={"x": {"V": lambda T: 2 * T}}), numbers(5, 7), ints(0, 0, 0, 0))


def test_no_index_picks_from_an_empty_array():
    with refused(sp.OutOfBoundsError, "`x` has 0", at="lambda T, ids"):
        take(numbers(0, 7), ints(0))
    assert take(numbers(0, 7), ints()).shape == (0, 7)


def test_a_function_may_capture_an_array():
    x, order = numbers(5, 128), jnp.array([4, 0, 3])
    kernel = take.replace(window={"x": {"V": lambda T, ids: order[T] - ids[...].sum()}})
    assert_everywhere(kernel, (x, ints(1, -1, 0)), x[[4, 0, 3]])
    assert "tpu_custom_call" in kernel.lower(x, ints(1, -1, 0), target="tpu").as_text()


def test_a_static_negative_index_wraps():
    x = numbers(5, 7)
    assert_close(take.replace(window={"x": {"V": lambda: -1}})(x, ints(0, 0)), x[[4, 4]])


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_a_table_may_hold_narrow_integers(dtype):
    x, ids = numbers(5, 7), np.array([3, 1], dtype)
    assert_everywhere(take, (x, ids), x[ids])


def test_a_function_takes_static_parameters_sizes_and_blocks():
    def place(T, shift, block):
        return sp.ds((T * block["T"] + shift) % sp.size("V"), block["T"])

    @sp.safe_kernel(block={"T": 2}, window={"x": {"V": place}})
    def kernel(x: Float[In, "V"], o: Float[Out, "T"], *, T: int, shift: int):
        o[...] = x[...]

    x = numbers(12)
    for block in (2, 3):
        assert_close(kernel.replace(block={"T": block})(x, T=17, shift=6), np.tile(x, 2)[6:23])


@pytest.mark.parametrize(
    "function",
    [lambda T: T / 2, lambda T: None, lambda T: [], lambda T: T > 0, lambda T: jnp.arange(2), lambda T: sp.ds(T, 2, 2)],
)
def test_a_function_that_returns_no_position_is_refused(function):
    with refused(sp.ShapeError, "It must return an int, `sp.ds(start, size)`", at="lambda T"):
        take.replace(window={"x": {"V": function}})(numbers(5, 7), ints(0, 1))


@pytest.mark.parametrize(
    ("window", "error", "phrase"),
    [
        ({"y": {"V": lambda T: T}}, sp.ShapeError, "`y`, which is not a ref"),
        ({"ids": {"T": lambda T: T}}, sp.RefTypeError, "`ids`, which is not an `In`"),
        ({"x": {"T": lambda T: T}}, sp.ShapeError, "along `T`, which it does not have"),
        ({"x": {"V": lambda D: D}}, sp.ShapeError, "takes `D`"),
        ({"x": {"V": 3}}, sp.ShapeError, "is 3"),
        ({"x": lambda T: T}, sp.ShapeError, "maps axis names to functions"),
    ],
)
def test_a_malformed_window_is_refused(window, error, phrase):
    with refused(error, phrase, at="take.replace"):
        take.replace(window=window)


def test_a_function_cannot_ask_for_the_bodys_program_id():
    with refused(sp.ShapeError, "lambda T: ...", at="sp.program_id"):
        take.replace(window={"x": {"V": lambda: sp.program_id("T")}})(numbers(5, 7), ints(0, 1))


def test_branching_in_python_on_a_program_id_is_refused():
    with pytest.raises(sp.SafetyError, match="if T else"):
        take.replace(window={"x": {"V": lambda T: 1 if T else 0}})(numbers(5, 7), ints(0, 1))


# Halos

HALO = {"x": {"N": lambda N, block, reach: sp.ds(N * block["N"] - reach, block["N"] + 2 * reach)}}


@pytest.mark.parametrize(("size", "block", "reach"), [(16, 8, 1), (19, 8, 2), (3, 8, 1), (1, 1, 1), (10, 4, 9)])
def test_a_halo_hangs_over_both_ends(size, block, reach):
    @sp.safe_kernel(block={"N": block}, window=HALO)
    def kernel(x: Float[In, "N"], o: Float[Out, "N"], largest: Float[Out, "N"], *, reach: int):
        filled = x.load(other=7)
        o[...] = filled[:block] + 2 * filled[2 * reach :]
        largest[...] = jnp.stack([x[i : i + block] for i in (0, reach, 2 * reach)]).max(0)

    x = numbers(size)
    filled, low = (np.pad(x, reach, constant_values=value) for value in (7, -np.inf))
    wanted = filled[:size] + 2 * filled[2 * reach :], np.max([low[i : i + size] for i in (0, reach, 2 * reach)], 0)
    assert_everywhere(kernel, (x,), wanted, reach=reach)


def test_an_unfilled_halo_that_reaches_an_output_is_refused():
    @sp.safe_kernel(block={"N": 8}, window=HALO)
    def kernel(x: Float[In, "N"], o: Float[Out, "N"], *, reach: int = 1):
        o[...] = x[:-2] + x[2:]

    with refused(sp.PaddingError, "`x`"):
        kernel(numbers(16))


def test_a_window_of_a_longer_input_gives_a_valid_convolution():
    @sp.safe_kernel(block={"N-2": 8}, window={"x": {"N": lambda M: sp.ds(M * 8, 10)}})
    def kernel(x: Float[In, "N"], o: Float[Out, "M=N-2"]):
        o[...] = x[:-2] - x[2:]

    x = numbers(21)
    assert_everywhere(kernel, (x,), x[:-2] - x[2:])


@sp.safe_kernel(block={"T": None}, window={"x": {"N": lambda T, starts: sp.ds(starts[T], 4)}})
def summary(
    x: Float[In, "N"], starts: Int[SmemIn, "T"], mean: Float[Out, "T"], mask: Int32[Out, "T 4"], count: Int32[Out, "T"]
):
    mean[...], mask[...], count[...] = x[...].mean(), x.mask.astype(jnp.int32), x.valid_shape[0]


def test_a_window_at_a_run_time_start_has_an_edge_at_either_end():
    x, starts = numbers(10), ints(-3, -1, 0, 3, 7, 9)
    places = starts[:, None] + np.arange(4)
    real = (places >= 0) & (places < 10)
    assert_everywhere(summary, (x, starts), (x[places % 10].mean(1, where=real), real, real.sum(1)))


@each_target
@pytest.mark.parametrize("bad", [-4, 10, 2**31 - 2])
def test_a_window_wholly_outside_its_array_is_out_of_bounds(target, bad):
    with refused(sp.OutOfBoundsError, "`starts[1]`", f"holds {bad}"):
        summary.on(target)(numbers(10), ints(0, bad))


@each_target
def test_an_entry_that_overflows_when_scaled_is_still_out_of_bounds(target):
    kernel = summary.replace(window={"x": {"N": lambda T, starts: sp.ds(starts[T] * 4, 4)}})
    with refused(sp.OutOfBoundsError, "`starts[1]`", f"holds {2**30}"):
        kernel.on(target)(numbers(10), ints(0, 2**30))


# Gathered lists


def three(T, ids):
    return [ids[3 * T + i] for i in range(3)]


@sp.safe_kernel(block={"T": 3}, window={"x": {"V": three}}, init={"top": -np.inf})
def bag(x: Float[In, "V D"], ids: Int[SmemIn, "T"], rows: Float[Out, "T D"], top: Float[Out, "D"]):
    rows[...] = x[...]
    top[...] = jnp.maximum(top[...], x[...].max(0))


@pytest.mark.parametrize("count", [1, 6, 7])
def test_entries_past_the_end_of_a_table_are_absent(count):
    x, ids = numbers(6, 5), ints(4, 1, 4, 5, 2, 1, 3)[:count]
    x[0] = np.nan
    assert_everywhere(bag, (x, ids), (x[ids], x[ids].max(0)))


def test_an_absent_entry_is_not_out_of_bounds_whatever_is_computed_from_it():
    x, ids = numbers(6, 5), ints(4, 1, 6, 5)
    kernel = bag.replace(window={"x": {"V": lambda T, ids: [row - 1 for row in three(T, ids)]}})
    assert_everywhere(kernel, (x, ids), (x[ids - 1], x[ids - 1].max(0)))


@each_target
def test_a_bad_entry_of_a_list_is_named(target):
    with refused(sp.OutOfBoundsError, "`x`", "`ids[4]`", "holds 6"):
        bag.on(target)(numbers(6, 5), ints(0, 1, 2, 3, 6))


def test_an_entry_before_the_start_of_a_table_is_out_of_bounds():
    with refused(sp.OutOfBoundsError, "`ids`", "-1"):
        kernel = bag.replace(window={"x": {"V": lambda T, ids: [ids[3 * T + i - 1] for i in range(3)]}})
        kernel(numbers(6, 5), ints(0, 1, 2, 3))


@pytest.mark.parametrize("other", [None, 2])
def test_a_masked_entry_is_absent_unless_it_is_filled(other):
    def chosen(B, ids):
        return [ids.at[B, i].load(mask=ids[B, i] >= 0, other=other) for i in range(3)]

    @sp.safe_kernel(block={"B": None}, window={"x": {"V": chosen}})
    def kernel(x: Float[In, "V D"], ids: Int[SmemIn, "B 3"], mean: Float[Out, "B D"], mask: Int32[Out, "B 3 D"]):
        mean[...], mask[...] = x[...].mean(0), x.mask.astype(jnp.int32)

    x, ids = numbers(6, 5), ints(-1, 4, 5, 1, -9, 3, 0, 1, 2).reshape(3, 3)
    rows, real = x[np.where(ids >= 0, ids, 2)], np.broadcast_to((ids >= 0)[..., None] | (other == 2), (3, 3, 5))
    assert_everywhere(kernel, (x, ids), (rows.mean(1, where=real), real))


def test_only_an_entry_of_a_list_may_be_absent():
    with refused(sp.PaddingError, "`ids`", "other=", at="mask=T > 0"):
        take.replace(window={"x": {"V": lambda T, ids: ids.at[T].load(mask=T > 0)}})(numbers(5, 7), ints(0, 1))


def test_an_absent_entry_that_reaches_an_output_is_refused():
    @sp.safe_kernel(block={"U": 3}, window={"x": {"V": lambda U, ids: three(U, ids)}})
    def kernel(x: Float[In, "V D"], ids: Int[SmemIn, "T"], o: Float[Out, "U D"], *, U: int):
        o[...] = x[...]

    with refused(sp.PaddingError, "`x`"):
        kernel(numbers(6, 5), ints(0, 1, 2, 3), U=6)


def test_lists_along_two_axes_gather_every_pair():
    window = {"x": {"M": lambda: [3, 0], "N": lambda ids: [ids[0], ids[1], 1]}}

    @sp.safe_kernel(block={}, window=window)
    def kernel(x: Float[In, "M D N"], ids: Int[SmemIn, "2"], o: Float[Out, "2 D 3"]):
        o[...] = x[...]

    x = numbers(4, 2, 5)
    assert_everywhere(kernel, (x, ints(4, 2)), x[[3, 0]][..., [4, 2, 1]])


def test_a_store_to_a_gathered_input_is_refused():
    @sp.safe_kernel(block={"T": 3}, window={"x": {"V": three}})
    def kernel(x: Float[In, "V D"], ids: Int[SmemIn, "T"], o: Float[Out, "T D"]):
        x[...] += 1
        o[...] = x[...]

    with refused(sp.RefTypeError, "`x`, which is an input", at="x[...] += 1"):
        kernel(numbers(6, 5), ints(0, 1, 2))


# Outputs

SLOT = {"V": lambda T, ids: ids[T]}


@sp.safe_kernel(block={"T": None}, window={"cache": SLOT})
def put(x: Float[In, "T D"], ids: Int[SmemIn, "T"], cache: Float[InOut, "V D"]):
    cache[...] = x[...]


@sp.safe_kernel(block={"T": None}, window={"o": SLOT}, init={"o": 1})
def segment_sum(x: Float[In, "T D"], ids: Int[SmemIn, "T"], o: Float[Out, "V D"], *, V: int):
    o[...] += x[...]


def test_unvisited_blocks_of_an_inout_keep_their_input():
    x, cache = numbers(2, 7), numbers(5, 7, seed=1)
    wanted = cache.copy()
    wanted[[3, 1]] = x
    assert_everywhere(put, (x, ints(3, 1), cache), wanted)


def test_consecutive_visits_accumulate_and_unvisited_blocks_hold_their_init():
    x, ids, wanted = numbers(5, 7), ints(3, 3, 0, 0, 4), np.ones((6, 7))
    np.add.at(wanted, ids, x)
    assert_everywhere(segment_sum, (x, ids), wanted, V=6)


def test_an_empty_table_leaves_the_init():
    assert_close(segment_sum(numbers(0, 7), ints(), V=2), np.ones((2, 7)))


def test_an_unsorted_table_revisits_a_block_out_of_turn():
    with refused(sp.RaceError, "`o`", "out of turn", "T=2"):
        segment_sum(numbers(3, 7), ints(3, 0, 3), V=6)


@each_target
def test_a_bad_entry_for_an_output_is_named(target):
    with refused(sp.OutOfBoundsError, "`cache`", "`ids[1]`", "holds 5"):
        put.on(target)(numbers(2, 7), ints(3, 5), numbers(5, 7))


def test_an_output_with_no_init_must_be_covered_by_its_table():
    @sp.safe_kernel(block={"T": None}, window={"o": SLOT})
    def kernel(x: Float[In, "T D"], ids: Int[SmemIn, "T"], o: Float[Out, "V D"], *, V: int):
        o[...] = x[...]

    x = numbers(3, 7)
    assert_everywhere(kernel, (x, ints(2, 0, 1)), x[[1, 2, 0]], V=3)
    with refused(sp.CoverageError, "`o[2, 0]`"):
        kernel(x, ints(3, 0, 1), V=4)


def shifted(place, **options):
    @sp.safe_kernel(block={"N": 4}, window={"o": {"P": place}}, **options)
    def kernel(x: Float[In, "N"], o: Float[Out, "P"], *, P: int):
        o[...] = x[...]

    return kernel


def test_an_output_window_may_be_unaligned_and_hang_over_both_ends():
    x = numbers(12)
    assert_everywhere(shifted(lambda N: sp.ds(4 * N - 1, 4)), (x,), x[1:10], P=9)
    assert_everywhere(shifted(lambda N: sp.ds(4 * N + 1, 4), init={"o": 5}), (x,), np.r_[5, x, 5], P=14)


def test_output_windows_that_overlap_race():
    with refused(sp.RaceError, "`o`", "N=0", "N=1"):
        shifted(lambda N: sp.ds(3 * N, 4))(numbers(12), P=10)


def test_output_windows_that_leave_a_gap_do_not_cover():
    with refused(sp.CoverageError, "`o[4"):
        shifted(lambda N: sp.ds(5 * N, 4))(numbers(12), P=14)


def test_an_output_window_cannot_take_an_inputs_padding():
    with refused(sp.PaddingError, "`x`"):
        shifted(lambda N: sp.ds(4 * N, 4))(numbers(10), P=12)


def test_an_output_cannot_be_gathered():
    with refused(sp.ShapeError, "for an input a list"):
        shifted(lambda N: [4 * N + i for i in range(4)])(numbers(12), P=12)


def test_an_output_window_at_a_run_time_start_leaves_its_neighbours():
    @sp.safe_kernel(block={"B": None}, window={"cache": {"S": lambda B, ends: sp.ds(ends[B], 3)}})
    def append(new: Float[In, "B 3 D"], ends: Int[SmemIn, "B"], cache: Float[InOut, "B S D"]):
        cache[...] = new[...]

    new, cache = numbers(2, 3, 5), numbers(2, 9, 5, seed=1)
    wanted = cache.copy()
    wanted[0, 1:4], wanted[1, 6:] = new
    assert_everywhere(append, (new, ints(1, 6), cache), wanted)


def test_overlapping_windows_of_a_sequential_axis_accumulate():
    @sp.safe_kernel(block={"F": None}, sequential=("F",), window={"o": {"N": lambda F: sp.ds(2 * F, 4)}}, init={"o": 0})
    def overlap_add(frames: Float[In, "F 4"], o: Float[Out, "N=2*F+2"]):
        o[...] += frames[...]

    frames, wanted = numbers(3, 4), np.zeros(8)
    np.add.at(wanted, 2 * np.arange(3)[:, None] + np.arange(4), frames)
    assert_everywhere(overlap_add, (frames,), wanted)


def test_scratch_has_no_window():
    def kernel(x: Float[In, "N"], o: Float[Out, "N"], stage: Float[Scratch, "N"]):
        o[...] = x[...]

    with refused(sp.RefTypeError, "`stage`"):
        sp.safe_kernel(kernel, block={"N": 4}, window={"stage": {"N": lambda N: N}})


@pytest.mark.parametrize(
    "pages",
    [lambda B, table: [table[B][j] for j in range(4)], lambda B, table: list(table[B, sp.ds(0, 4)])],
    ids=["indexed twice", "unpacked"],
)
def test_an_entry_past_the_end_of_a_row_of_a_table_is_absent(pages):
    @sp.safe_kernel(block={"B": None}, window={"x": {"P": pages}})
    def total(table: Int[SmemIn, "B 3"], x: Float[In, "P D"], o: Float[Out, "B D"]):
        o[...] = x[...].sum(0)

    table, x = np.int32([[2, 0, 1], [4, 4, 3]]), numbers(5, 128)
    assert_close(total(table, x), x[table].sum(1))
    summed = total.replace(window={"x": {"P": lambda B, table: [table[B].max(), jnp.min(table[B])]}})
    assert_close(summed(table, x), x[table.max(1)] + x[table.min(1)])


def test_a_static_parameter_beats_a_window_functions_default():
    @sp.safe_kernel(block={"H": None}, window={"x": {"G": lambda H, group=1: H // group}})
    def share(x: Float[In, "G D"], o: Float[Out, "H D"], *, H: int, group: int):
        o[...] = x[...]

    assert_close(share(x := numbers(6, 128), H=6, group=2), x[np.arange(6) // 2])


def test_a_window_reads_the_id_of_an_axis_that_is_an_expression():
    @sp.safe_kernel(block={"N-2": 128}, window={"x": {"N": lambda: sp.ds(sp.program_id("N-2") * 128, 130)}})
    def ends(x: Float[In, "N"], o: Float[Out, "N-2"]):
        o[...] = x[:-2] + x[2:]

    assert_close(ends(x := numbers(300)), x[:-2] + x[2:])
