"""Forward-mode derivatives of a `pallas_call`: the same call, with a tangent beside each ref that has one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, compress, pairwise
from typing import Any

import jax

from safepallas import _jax
from safepallas.ir.program import Program
from safepallas.ir.source import Source
from safepallas.trace.pallas import import_call


def _differentiated(eqn: Any, names: Sequence[str], varying: Sequence[bool]) -> tuple[Any, list[str]]:
    """The equation and the names of its refs. Inputs, outputs and scratch are each followed by their tangents."""
    mapping, body = eqn.params["grid_mapping"], eqn.params["jaxpr"]
    tables = mapping.num_index_operands
    if eqn.params["input_output_aliases"] or mapping.num_dynamic_grid_bounds or any(varying[:tables]):
        raise NotImplementedError
    moving = [*varying, *(jax.dtypes.issubdtype(x.aval.dtype, jax.numpy.inexact) for x in body.invars[len(varying) :])]
    groups = list(pairwise(accumulate([0, tables, mapping.num_inputs, mapping.num_outputs, len(moving)])))

    def arranged(own: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        rest = iter(tangents)
        return [x for a, b in groups for x in (*own[a:b], *(next(rest) for _ in compress(own[a:b], moving[a:b])))]

    with mapping.trace_env():
        new = _jax.jvp_of_body(body, moving)
    blocks = [None] * tables + list(mapping.block_mappings)
    mapping = mapping.replace(
        block_mappings=tuple(arranged(blocks, list(compress(blocks, moving)))[tables:]),
        num_inputs=mapping.num_inputs + sum(varying),
        num_outputs=mapping.num_outputs + sum(moving[slice(*groups[2])]),
    )
    new = new.replace(invars=arranged(new.invars[: len(moving)], new.invars[len(moving) :]))
    params = {**eqn.params, "jaxpr": new, "grid_mapping": mapping}
    eqn = eqn.replace(invars=[*eqn.invars, *compress(eqn.invars, varying)], params=params)
    return eqn, arranged(names, [f"d({name})" for name in compress(names, moving)])


def import_with_tangents(eqn: Any, names: Sequence[str], source: Source, unchecked: frozenset[str]) -> Program:
    """As `import_call`, and sets `Program.tangents`. It is called under the mesh that traced the equation."""
    device = jax.sharding.get_abstract_mesh().abstract_device

    @cache
    def tangents(varying: tuple[bool, ...]) -> Program | None:
        with _jax.detached(device):
            try:
                differentiated = _differentiated(eqn, names, varying)
            except NotImplementedError:  # JAX raises it too, for an op with no derivative
                return None
            return import_with_tangents(*differentiated, source, unchecked)

    return replace(import_call(eqn, names, source, unchecked), tangents=tangents)
