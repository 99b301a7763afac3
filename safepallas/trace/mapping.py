"""The rule for an access under a `jax.vmap` inside a body."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.interpreters import batching

from safepallas.trace.access import arrays_at
from safepallas.trace.primitives import access_p


def _map(leaves: Sequence[Any], dims: Sequence[int | None], *, tree: Any, result: Any, **params: Any) -> Any:
    """Mapped positions become index arrays, in which an absent lane is skipped. Anything else becomes a loop."""
    size = next(x.shape[dim] for x, dim in zip(leaves, dims) if dim is not None)
    leaves = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(leaves, dims)]
    mapped = {id(x) for x, dim in zip(leaves, dims) if dim is not None}
    raw, layers, *operands = jax.tree.unflatten(tree, leaves)
    last = layers[-1] if layers and isinstance(layers[-1], tuple) else ()
    arrays = {place: x for place, x in enumerate(last) if not isinstance(x, pl.Slice)}
    others = jax.tree.leaves((raw, layers[:-1], [x for x in last if isinstance(x, pl.Slice)]))
    if mapped.isdisjoint(map(id, arrays.values())) or not mapped.isdisjoint(map(id, others)):

        def one(i: Any) -> Any:
            own = (x[i] if id(x) in mapped else x for x in leaves)
            return access_p.bind(*own, tree=tree, result=result, **params)

        outputs = lax.map(one, jnp.arange(size, dtype=jnp.int32))
        return outputs, [0] * len(outputs)
    rank = max(jnp.ndim(x) - (id(x) in mapped) for x in arrays.values())
    aligned = lambda x: jnp.expand_dims(x, range(1, 2 + rank - x.ndim)) if id(x) in mapped else x
    at = arrays_at(last)
    spread = lambda x: x if id(x) in mapped else jnp.broadcast_to(x, (size, *x.shape))
    operands = [None if x is None else jnp.moveaxis(spread(x), 0, at) for x in operands]
    leaves, tree = jax.tree.flatten((raw, [*layers[:-1], tuple(map(aligned, last))], *operands))
    result = result and ((*result[0][:at], size, *result[0][at:]), result[1])
    outputs = access_p.bind(*leaves, tree=tree, result=result, **params)
    return outputs, [at] * len(outputs)


batching.primitive_batchers[access_p] = _map
