"""Five ways in which raw Pallas fails, each beside what safepallas does."""

import textwrap

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float

import safepallas as sp
from safepallas import GmemIn, In, InOut, Out, Scratch

ROWS = np.arange(128, dtype=np.float32)[:, None].repeat(128, 1)


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def lowered(function, x, platform):
    device = (
        jax.sharding.AbstractDevice(device_kind="TPU v5e", num_cores=1, platform="tpu") if platform == "tpu" else None
    )
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        return jax.jit(function).trace(x).lower(lowering_platforms=(platform,))


class SwapPastTheEdge:
    """A swap on a ragged array runs out of bounds, because it has no mask."""

    symptom = "Out-of-bounds swap"
    arguments, right = (ROWS[:20], ROWS[:20] + 1), ROWS[:20] + 1

    def raw():
        def body(x, y):
            window = pl.ds(pl.program_id(0) * 8, 8)
            jax.ref.swap(y, window, jnp.ones((8, 128)))

        try:
            return pl.pallas_call(body, like(ROWS[:20]), grid=(3,), interpret=pltpu.InterpretParams())(
                ROWS[:20]
            ).block_until_ready()
        finally:
            pltpu.reset_tpu_interpret_mode_state()

    @sp.safe_kernel(block={"M": 8})
    def safe(y: Float[sp.GmemInOut, "M N"], x: Float[In, "M N"]):
        y.at[sp.ds(sp.program_id("M") * 8, 8)].swap(x[...])


class WritePastTheEnd:
    """Rows 112:128 are written to a buffer of 120, and `interpret=True` moves the write back by 8."""

    symptom = "row 104 holds 112"
    arguments, right, wrong_arguments = (ROWS[:120],), ROWS[:120], (ROWS,)

    def raw():
        def body(x, o):
            o[pl.ds(pl.program_id(0) * 16, 16)] = x[...]

        blocks = [pl.BlockSpec((16, 128), lambda i: (i, 0))]
        got = pl.pallas_call(body, like(ROWS[:120]), grid=(8,), in_specs=blocks, interpret=True)(ROWS[:120])
        return f"row 104 holds {got[104, 0]:.0f}"

    @sp.safe_kernel(block={"M": 16})
    def safe(x: Float[In, "M N"], o: Float[Out, "120 N"], stage: Float[Scratch, "120 N"]):
        stage[sp.ds(sp.program_id("M") * 16, 16)] = x[...]

        @sp.when(sp.is_last("M"))
        def _():
            o[...] = stage[...]

    wrong = safe  # with 128 rows, it is real data that would fall outside


class MaskedStridedStore:
    """A masked store to every other row does not lower for TPU."""

    symptom = "strided store"
    arguments, right = (ROWS[:16],), np.where((ROWS[:16] % 2 == 0) & (ROWS[:16] > 5), -1, ROWS[:16])

    def raw():
        def body(x, o):
            pltpu.store(o.at[::2], jnp.full((8, 128), -1.0), mask=x[::2] > 5)

        return lowered(pl.pallas_call(body, like(ROWS[:16])), ROWS[:16], "tpu")

    @sp.safe_kernel(block={})
    def safe(x: Float[InOut, "M N"]):
        x.at[::2].store(-1, mask=x[::2] > 5)


class StoreToAValue:
    """A loaded value is taken for its ref, and the error names neither."""

    symptom = "Can only call `store` on a `Ref`"
    arguments = wrong_arguments = (ROWS[1:9],)
    right = np.where(ROWS[1:9] == 1, 0, ROWS[1:9])

    def raw():
        return pl.pallas_call(lambda x, o: pltpu.store(o[...], x[...]), like(ROWS), interpret=True)(ROWS)

    @sp.safe_kernel(block={})
    def wrong(x: Float[InOut, "M N"]):
        block = x[...]
        block[0] = 0

    @sp.safe_kernel(block={})
    def safe(x: Float[InOut, "M N"]):
        x[0] = 0


class TransposeOfGlobalMemory:
    """A ref to global memory is transposed, which is refused only when lowering for a GPU."""

    symptom = "Non-indexing transforms on GMEM refs"
    arguments = wrong_arguments = (ROWS,)
    right = ROWS.T

    def raw():
        from jax.experimental.pallas import mosaic_gpu as plgpu

        def body(x, o, stage, barrier):
            plgpu.copy_gmem_to_smem(x.transpose((1, 0)), stage, barrier)
            plgpu.barrier_wait(barrier)
            o[...] = stage[...]

        scratch = [plgpu.SMEM(ROWS.shape, ROWS.dtype), plgpu.Barrier()]
        return lowered(plgpu.kernel(body, out_type=like(ROWS), scratch_types=scratch), ROWS, "cuda")

    @sp.safe_kernel(block={})
    def wrong(x: Float[GmemIn, "M N"], o: Float[Out, "N M"]):
        o[...] = x.T[...]

    @sp.safe_kernel(block={})
    def safe(x: Float[GmemIn, "M N"], o: Float[Out, "N M"]):
        o[...] = x[:, :].T


FAILURES = (SwapPastTheEdge, WritePastTheEnd, MaskedStridedStore, StoreToAValue, TransposeOfGlobalMemory)


def outcome(function, *arguments):
    try:
        return str(function(*arguments))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main():
    for failure in FAILURES:
        raw = outcome(failure.raw)
        raw = next((line for line in raw.splitlines() if failure.symptom in line), raw)
        np.testing.assert_array_equal(failure.safe(*failure.arguments), failure.right)
        print(f"\n{failure.__doc__}\n  raw Pallas: {textwrap.shorten(raw, 150)}")
        if hasattr(failure, "wrong"):
            print("  safepallas:", outcome(failure.wrong, *failure.wrong_arguments).replace("\n", "\n" + " " * 14))
        print(f"  safepallas: the right answer{', once that is put right' * hasattr(failure, 'wrong')}")


if __name__ == "__main__":
    main()
