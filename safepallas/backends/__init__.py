"""Turns a checked Program into JAX code for one target.

Each back end has `run(program, arguments, ...) -> (outputs, record)`, traced under `jit`. `record` is None if the
program has no `check` op. Otherwise it is an int32 vector: the inputs, after the first, of a failed check with the
lowest code, or one that starts with `NO_FAULT`.
"""

from safepallas.ir.program import Program, walk

NO_FAULT = 2**31 - 1


def record_length(program: Program) -> int:
    """The length of the fault record, or 0 if there is none. All checks of a program have as many inputs."""
    return next((len(op.inputs) - 1 for op in walk((*program.body, *program.epilogue)) if op.name == "check"), 0)
