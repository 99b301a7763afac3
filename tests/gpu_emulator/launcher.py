"""Runs the host function that Mosaic GPU compiled, to learn the grid, the parameters and the TMA descriptors."""

import itertools
import re

import numpy as np

from gpu_emulator.memory import Memory, Tensor, global_address
from gpu_emulator.threads import THREAD, Warpgroup, parse

_TABLE = 1 << 20


def _run_host(text, count):
    """The function is straight-line code on integers, pointers and structs. Returns its calls, and its memory."""
    table, body = re.search(r"^define \w+ @[^(]+\([^)]*(%\d)\) \{\n(.*?)^\}", text, re.M | re.S).groups()
    values, calls = {"%0": 0, "%1": 0, table: _TABLE}, []
    memory = {_TABLE + 8 * number: global_address(number) for number in range(count)}
    fresh = itertools.count(2 * _TABLE, _TABLE)
    for line in body.splitlines()[:-1]:
        line = re.sub(r", align \d+", "", line)
        size = 1 if re.search(r"getelementptr [a-z ]*i8,", line) else 8
        result, name, rest = re.fullmatch(r"\s*(?:(%\w+) = )?(\w+) (.*)", line).groups()
        words = re.findall(r"%\w+|(?<![\w@])-?\d+\b|undef|poison", re.sub(r"\{[^}]*\}|\[[^]]*\]", "", rest))
        x = [values[word] if word[0] == "%" else {} if word.isalpha() else int(word) for word in words]
        if name == "store":
            memory[x[1]] = x[0]
        elif name == "call":
            calls.append((re.search(r"@(\w+)", rest)[1], x))
        else:
            values[result] = {
                "alloca": lambda x, _: next(fresh),
                "load": lambda x, _: memory.get(
                    x[0], x[0]
                ),  # descriptors are copied whole; their address stands for them
                "insertvalue": lambda x, _: x[0] | {tuple(x[2:]): x[1]},
                "extractvalue": lambda x, _: x[0][tuple(x[1:])],
                "getelementptr": lambda x, size: x[0] + x[-1] * size,
                "add": lambda x, _: x[0] + x[1],
                "mul": lambda x, _: x[0] * x[1],
                "ptrtoint": lambda x, _: x[0],
                "inttoptr": lambda x, _: x[0],
            }[name](x, size)
    return calls, memory


def launch(compiled, buffers):
    """Runs every block in turn, changing `buffers`: the kernel's inputs, then its outputs."""
    calls, host = _run_host(compiled.launcher, len(buffers))
    array = lambda address, count: [host[address + 8 * n] for n in range(count)]
    tensors = {}
    for name, x in calls[:-1]:
        assert name == "mosaic_gpu_init_tma_desc"
        descriptor, base, _, rank, sizes, strides, swizzle, box = x
        tensors[descriptor] = Tensor(base, array(sizes, rank), array(strides, rank), swizzle, array(box, rank))
    _, *grid, _, _, _, threads, _, _, shared_bytes, _, _, pointers = calls[-1][1][:14]
    names = set(re.findall(r"\w+_kernel_param_\d+", compiled.ptx))
    assert threads == 128
    parameters = [host.get(address, address) for address in array(pointers, len(names))]
    program, buffers, symbols = parse(compiled.ptx), list(buffers), {}
    for name, size, numbers in re.findall(r"\.(?:global|local) .*\.b8\s+(\w+)\[(\d+)\](?: = \{(.*)\})?;", compiled.ptx):
        # libdevice has tables, and scratch for each thread
        symbols[name] = global_address(len(buffers)) + (0 if numbers else THREAD * 16 * int(size))
        table = [int(number) for number in numbers.split(",") if number]
        buffers.append(np.pad(np.array(table, np.uint8), (0, 128 * 16 * int(size))))
    symbols |= {name: value for name, value in zip(sorted(names, key=lambda name: (len(name), name)), parameters)}
    for block in itertools.product(*map(range, grid)):
        Warpgroup(program, Memory(buffers, shared_bytes, tensors), symbols, block).run()
