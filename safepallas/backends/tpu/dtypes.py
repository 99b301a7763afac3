"""Refuses the dtypes that a TPU lacks, and narrows the 64-bit values that x64 mode brings into a 32-bit kernel.

Those come from Python numbers, iotas and sums of integers. An integer is narrowed only where the result cannot change.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from safepallas.analysis.scalars import Scalars
from safepallas.backends.tpu.rewriting import Pass
from safepallas.errors import Line, TargetError
from safepallas.ir.dims import MOVES
from safepallas.ir.program import Atom, Buffer, Const, Op, Program, Space, Var, const, walk

_NARROWED = {np.dtype(f"{kind}8"): np.dtype(f"{kind}4") for kind in "fiu"}
_WRAPS = MOVES | {"add", "sub", "mul", "neg", "and", "or", "xor", "not", "select", "store", "multiple_of"}
"""The ops whose low 32 bits depend on no others."""
_KEEPS = MOVES | {"min", "max", "select", "multiple_of", "and", "or", "xor", "div", "rem", "shift_right_arithmetic"}
"""The ops whose result fits 32 bits if their inputs do."""


def _lacks(what: str, dtype: np.dtype, line: Line | None, advice: str = "") -> TargetError:
    nearest = {"float16": "bfloat16 or float32"}.get(dtype.name) or _NARROWED.get(dtype, "a pair of float32 arrays")
    return TargetError(f"{what} is {dtype}, which a TPU does not have.", line, f"Use {nearest}{advice}.")


def _is_lacking(dtype: np.dtype, interpret: bool) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating) or (dtype == np.float16 and not interpret)


class _Narrow(Pass):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.before = Scalars(program.definitions, program.axes)
        self.cut: set[Atom | Buffer] = set()
        """The integers and registers of which only the low bits are kept."""
        count = -1
        while count != len(self.cut):
            count = len(self.cut)
            for op in walk(program.body):
                self.trace_cuts(op)

    def fits(self, x: Atom) -> bool:
        (low, high), limits = self.before.range(x), np.iinfo(_NARROWED[x.dtype])
        return limits.min <= low and high <= limits.max

    def is_cut(self, x: Atom) -> bool:
        return x in self.cut or (
            isinstance(x, Const) and x.dtype.kind in "iu" and x.dtype in _NARROWED and not self.fits(x)
        )

    def trace_cuts(self, op: Op) -> None:
        from_cut = any(map(self.is_cut, op.inputs)) or (op.name == "load" and op.view.buffer in self.cut)
        if op.name == "store" and from_cut:
            self.cut.add(op.view.buffer)
        keeps = op.name in _KEEPS or op.name in ("load", "sort", "gather") or op.params.get("kind") in ("min", "max")
        for x in op.outputs:
            if x.dtype in _NARROWED and x.dtype.kind != "f" and not self.fits(x) and (from_cut or not keeps):
                self.cut.add(x)

    def constant(self, atom: Const) -> Atom:
        with np.errstate(over="ignore"):
            return const(atom.value, _NARROWED[atom.dtype], atom.shape) if atom.dtype in _NARROWED else atom

    def read(self, atom: Atom) -> Atom:
        return self.constant(atom) if isinstance(atom, Const) else super().read(atom)

    def on_alloc(self, op: Op) -> None:
        if (buffer := op.view.buffer).dtype in _NARROWED:
            self.renamed[buffer] = replace(buffer, dtype=_NARROWED[buffer.dtype])
        self.copy(op, [])

    def default(self, op: Op, *inputs: Atom) -> Any:
        to_int = op.name == "convert" and op.output.dtype.kind in "iu"
        if not (op.name in _WRAPS or to_int or op.params.get("kind") in ("sum", "prod")):
            for x in filter(self.is_cut, op.inputs):
                raise _lacks("a value here", x.dtype, op.source.line, ": convert it, or pass dtype= where it is made")
        if op.name == "convert" and op.output.dtype == np.float64 and op.inputs[0].dtype.kind not in "biu":
            raise _lacks("this value", op.output.dtype, op.source.line)
        if op.name == "bitcast_convert_type" and op.output.dtype in _NARROWED:
            raise _lacks("this value", op.output.dtype, op.source.line)
        outputs = tuple(Var(x.shape, _NARROWED[x.dtype]) if x.dtype in _NARROWED else x for x in op.outputs)
        return self.copy(replace(op, outputs=outputs), inputs)


def check_dtypes(program: Program, interpret: bool) -> Program:
    allocated = (op.view.buffer for op in walk(program.body) if op.name == "alloc")
    for buffer in (*program.operand_of, *program.scratch, *(x for x in allocated if x.space is not Space.REGISTER)):
        if _is_lacking(buffer.dtype, interpret) or buffer.dtype in _NARROWED:
            raise _lacks(f"`{buffer.name}`", buffer.dtype, buffer.source.line or program.source.line)
    for x, op in program.definitions.items():
        if _is_lacking(x.dtype, interpret):
            raise _lacks("this value", x.dtype, op.source.line)
    wide = any(x.dtype in _NARROWED for op in walk(program.body) for x in (*op.inputs, *op.outputs))
    return _Narrow(program).rewrite() if wide else program
