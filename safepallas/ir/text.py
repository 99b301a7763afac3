"""A Program as text, for people who work on the passes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from safepallas.ir.program import Atom, Const, Op, Program, Span, Var, View, is_const


def show(program: Program) -> str:
    names: dict[Var, str] = defaultdict(lambda: f"v{len(names)}", {axis.id: axis.name for axis in program.axes})

    def atom(x: Atom) -> str:
        return str(x.value) if isinstance(x, Const) else names[x]

    def span(s: Span) -> str:
        window = "" if s.size is None else f":+{s.size}" + (f":{s.stride}" if s.stride != 1 else "")
        return atom(s.start) + window + ("!" if s.spills else "")

    def view(v: View) -> str:
        return f"{v.buffer.name}[{'...' if v.is_whole else ', '.join(map(span, v.spans))}]"

    def lines(ops: Iterable[Op], indent: str) -> Iterator[str]:
        for op in ops:
            outputs = "".join(f"{names[var]}:{var.dtype}{list(var.shape)} = " for var in op.outputs)
            inputs = op.inputs[1:] if op.views and op.inputs and is_const(op.inputs[0], True) else op.inputs
            params = (f"{key}={str(value)[:40]}" for key, value in op.params.items() if key != "primitive")
            yield f"{indent}{outputs}{op.name} {' '.join((*map(view, op.views), *map(atom, inputs), *params))}"
            for number, region in enumerate(op.regions):
                if region:
                    yield f"{indent}  {number}:"
                    yield from lines(region, indent + "    ")

    body = list(lines((*program.body, *program.epilogue), "  "))
    grid = ", ".join(f"{a.name}={a.size} {'parallel' if a.parallel else 'sequential'}" for a in program.axes)
    operands = (
        f"  {o.buffer.name}: {o.buffer.dtype}{list(o.shape)} at "
        + ", ".join(f"{atom(dim.index)}*{dim.unit}:+{dim.size}" for dim in o.block)
        for o in program.operands
    )
    return "\n".join((f"{program.name}({grid})", *operands, *body))
