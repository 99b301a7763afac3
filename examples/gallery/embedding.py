"""An embedding lookup, and its gradient by scatter-add. An id outside the table is an `OutOfBoundsError`."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32, Int

import safepallas as sp
from safepallas import GmemOut, In, Out, SmemIn


def rows(T, ids, block):
    return [ids[T * block["T"] + i] for i in range(block["T"])]


@sp.safe_kernel(block={"T": 8}, window={"table": {"V": rows}})
def lookup(table: Float[In, "V D"], ids: Int[SmemIn, "T"], o: Float[Out, "T D"]):
    o[...] = table[...]


@sp.safe_kernel(block={"T": 64}, init={"dtable": 0})
def scatter_add(ids: Int[In, "T"], do: Float[In, "T D"], dtable: Float32[GmemOut, "V D"], *, V: int):
    dtable.at[ids[...]].atomic_add(do[...])


@jax.custom_vjp
def embed(table, ids):
    return lookup(table, ids)


def _pull_back(saved, do):
    table, ids = saved
    return scatter_add(ids, do, V=len(table)).astype(table.dtype), None


embed.defvjp(lambda table, ids: (lookup(table, ids), (table, ids)), _pull_back)


def reference(table, ids):
    return jnp.take(table, ids, axis=0)


def example():
    rng = np.random.default_rng(0)
    table, do = (rng.standard_normal((count, 200), np.float32) for count in (50, 75))
    return table, rng.integers(0, 50, 75, np.int32), do


if __name__ == "__main__":
    table, ids, do = example()
    (o, pull), (wanted, wanted_pull) = (jax.vjp(f, table, ids) for f in (embed, reference))
    np.testing.assert_array_equal(o, wanted)
    np.testing.assert_allclose(pull(do)[0], wanted_pull(do)[0], atol=1e-5)
    print("embed and its gradient match jnp on", len(ids), "ids")
