"""Works out what the lanes past an array's end give to a reduction, so that a widened block can leave them out."""

from safepallas.analysis.linear import Lane, Linear
from safepallas.analysis.threads import Thread, input_key
from safepallas.ir import numerics
from safepallas.ir.dims import ELEMENTWISE
from safepallas.ir.program import BOOL, ZERO, Atom, Const, Op, Program, const, is_const
from safepallas.resizing import Resize

RESHAPING = ("broadcast", "reshape", "transpose")


class Overhang(Resize):
    """Builds a value with one lane along the thread, which stands for all those past the end if they are alike."""

    def __init__(self, program: Program, thread: Thread) -> None:
        super().__init__(program, thread, 1, ZERO, program.axes)
        self.count = -thread.size % thread.block

    def _compared(self, op: Op, difference: Linear) -> Atom | None:
        thread, x = self.thread, op.output
        if op.name in ("eq", "ne") or difference.leaves - {thread.axis.id, Lane(thread.dims[x])}:
            return None
        ends = {
            bool(numerics.ELEMENTWISE[op.name](thread.slope(difference, x)[1] * position + difference.constant, 0))
            for position in (thread.size, thread.size + self.count - 1)
        }
        return const(ends.pop(), BOOL, self._shape(x, x.shape)) if len(ends) == 1 else None

    def _input(self, op: Op, number: int) -> Atom | None:
        x = op.inputs[number]
        if isinstance(x, Const):
            return Const(x.value, self._shape(input_key(op, number), x.shape))
        if x not in self.thread.dims:
            return self.read(x)
        return self.b.remembered(("overhang", x), lambda: self._output(self.program.definitions[x]))

    def _output(self, op: Op) -> Atom | None:
        if op.name in numerics.COMPARISONS:
            x, y = map(self.thread.scalars.linear, op.inputs)
            if x is not None and y is not None:
                return self._compared(op, x - y)
        if not (op.name in ELEMENTWISE or op.name in RESHAPING) or len(op.outputs) != 1:
            return None
        inputs = [self._input(op, number) for number in range(len(op.inputs))]
        if op.name == "select" and isinstance(inputs[0], Const):
            return inputs[1 if inputs[0].value else 2]
        if op.name in ("and", "or") and op.output.dtype == BOOL:
            for deciding in inputs:
                if deciding is not None and is_const(deciding, op.name == "or"):
                    return deciding
        return None if None in inputs else self.resized(op, inputs)[0]  # type: ignore[arg-type]

    def share(self, op: Op) -> Atom | None:
        """What a reduction or contraction makes of those lanes alone, if that can be told."""
        kind = "sum" if op.name == "dot" else op.params["kind"]
        identity = Const(numerics.identity(kind, op.output.dtype).value, op.output.shape)
        lanes = [self._input(op, number) for number in range(len(op.inputs))] if self.count else []
        if all(x is not None and is_const(x, numerics.identity(kind, x.dtype).value) for x in lanes):
            return identity
        if op.name == "dot" or lanes[0] is None or kind in ("prod", "xor"):
            return None
        one = self.b.reduce(kind, lanes[0], op.params["axes"])
        return self.b.mul(one, self.count) if kind == "sum" else one

    def added_to(self, real: Atom, op: Op) -> Atom:
        """The op's output, given what it makes of the real lanes."""
        kind, share = "sum" if op.name == "dot" else op.params["kind"], self.share(op)
        assert share is not None
        unchanged = is_const(share, numerics.identity(kind, real.dtype).value)
        return real if unchanged else self.b.apply(numerics.COMBINERS[kind], real, share)
