"""The one walk over a body. A pass subclasses it and gives a rule for each op that it treats specially."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from safepallas.ir.builder import Builder
from safepallas.ir.program import Atom, Const, Op, Program, Var, View


class Interpreter[T]:
    """Maps each value to a `T`. The rule for op `name` is the method `on_name`, or else `default`.

    A rule takes the op and its inputs. It returns its output, a list of its outputs, or None if it has none.
    """

    def __init__(self) -> None:
        self.env: dict[Var, T] = {}

    def constant(self, atom: Const) -> T:
        raise NotImplementedError

    def default(self, op: Op, *inputs: T) -> T | list[T] | None:
        raise NotImplementedError(op.name)

    def read(self, atom: Atom) -> T:
        return self.constant(atom) if isinstance(atom, Const) else self.env[atom]

    def step(self, op: Op) -> None:
        rule: Callable[..., Any] = getattr(self, "on_" + op.name, self.default)
        result = rule(op, *map(self.read, op.inputs))
        if isinstance(result, list):
            self.env.update(zip(op.outputs, result))
        elif op.outputs and not op.regions:
            self.env[op.output] = result

    def run(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.step(op)


class Rewriter(Interpreter[Atom]):
    """Builds a new body from an old one. Ops without a rule are copied, and keep their output variables."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.b = Builder(program.source)
        self.b.constant_buffers = {o.buffer for o in program.operands if o.result is None} - program.mutable
        self.b.keeps_arrays = not program.masked

    def constant(self, atom: Const) -> Atom:
        return atom

    def read(self, atom: Atom) -> Atom:
        return self.env.get(atom, atom) if isinstance(atom, Var) else atom

    def view(self, view: View) -> View:
        return View(view.buffer, tuple(span.map(self.read) for span in view.spans))

    def step(self, op: Op) -> None:
        self.b.source = op.source
        super().step(op)

    def copy(self, op: Op, inputs: Sequence[Atom], views: Iterable[View] | None = None) -> list[Atom]:
        views = tuple(map(self.view, op.views) if views is None else views)
        return list(self.b.append(Op(op.name, tuple(inputs), op.outputs, op.params, views, (), op.source)))

    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom] | None:
        return self.copy(op, inputs)

    def run_region(self, op: Op, number: int) -> None:
        self.run(op.regions[number])

    def on_cond(self, op: Op, which: Atom) -> None:
        self.b.cond(which, [partial(self.run_region, op, number) for number in range(len(op.regions))])

    def on_loop(self, op: Op, count: Atom) -> None:
        self.b.loop(count, lambda _: self.run_region(op, 0), op.output, **op.params)

    def on_while(self, op: Op) -> None:
        self.b.append(replace(op, regions=(self.b.region(lambda: self.run_region(op, 0)),)))

    def result(self, **changes: Any) -> Program:
        """The program with the body built so far."""
        operands = tuple(
            replace(operand, block=tuple(replace(dim, index=self.read(dim.index)) for dim in operand.block))
            for operand in changes.pop("operands", self.program.operands)
        )
        axes = changes.pop("axes", self.program.axes)
        axes = tuple(replace(axis, last=axis.last and self.read(axis.last)) for axis in axes)
        return replace(self.program, body=tuple(self.b.ops), operands=operands, axes=axes, **changes)

    def rewrite(self) -> Program:
        self.run(self.program.body)
        return self.result()
