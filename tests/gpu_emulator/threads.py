"""Runs the 128 threads of one block. Those at the same instruction run it together."""

import re
from typing import NamedTuple

import numpy as np

from gpu_emulator.memory import SHARED_BASE, Fault, swizzled
from gpu_emulator.scalar import TYPES, compute, decode, encode

THREAD = np.arange(128)
_COLLECTIVE = ("bar", "shfl", "elect", "wgmma", "stmatrix")
_RETRY = r"\b(LAB_WAIT|DONE):|(@P1 )?bra.uni\s+(LAB_WAIT|DONE);"
"""The loop around a wait before jax 0.12. Here a wait succeeds at once, or never."""
_IGNORED = ("prefetch", "nanosleep", "membar")


class Instruction(NamedTuple):
    guard: str | None
    name: str
    flags: frozenset
    types: list
    operands: list


def parse(ptx):
    """The entry function's instructions, and the place of each label."""
    text = re.sub(r"//.*|^\s*\.(loc|pragma)\b.*|" + _RETRY, "", ptx[ptx.index(".entry") :], flags=re.M)
    instructions, labels = [], {}
    for statement in text[text.index("{") : text.rindex("$L__func_end" if "$L__func_end" in text else "}")].split(";"):
        prefix, guard, opcode, rest = re.fullmatch(
            r"((?:[\s{}]|\$\w+:)*)(?:@(\S+)\s+)?(\S*)(.*)", statement, re.S
        ).groups()
        labels.update(dict.fromkeys(re.findall(r"(\$\w+):", prefix), len(instructions)))
        if opcode and not opcode.startswith("."):
            name, *parts = opcode.split(".")
            types = [part for part in parts if part.removesuffix("x2") in TYPES or part == "tf32"]
            operands = [x.strip() for x in re.findall(r"\[[^]]*\]|\{[^}]*\}|[^,\s][^,]*", rest)]
            instructions.append(Instruction(guard, name, frozenset(parts) - set(types), types, operands))
    return instructions, labels


def _listed(operand):
    return [x.strip() for x in operand.strip("{}").split(",")]


class Warpgroup:
    def __init__(self, program, memory, symbols, block):
        (self.instructions, self.labels), self.memory = program, memory
        special = {"%tid.x": THREAD, "%laneid": THREAD % 32, "%ntid.x": 128, "%ntid.y": 1, "%tid.y": 0, "%tid.z": 0}
        special |= {f"%ctaid.{axis}": number for axis, number in zip("xyz", block)}
        self.registers = {name: np.broadcast_to(x, 128).astype(np.uint64) for name, x in (special | symbols).items()}
        self.active = np.ones(128, bool)

    def read(self, operand):
        if operand not in self.registers:
            if operand.startswith("!"):
                return encode(self.read(operand[1:]) == 0)
            if operand.startswith("%") or "shmem" in operand:
                value = SHARED_BASE if "shmem" in operand else 0xDEADBEEF
            else:
                value = int(operand[2:], 16) if operand[:2] in ("0f", "0F", "0d", "0D") else int(operand.rstrip("U"), 0)
            self.registers[operand] = np.full(128, value % 2**64, np.uint64)
        return self.registers[operand]

    def write(self, operand, bits):
        self.registers[operand] = np.where(self.active, bits, self.registers.get(operand, np.uint64(0xDEADBEEF)))

    def address(self, operand, flags):
        base, _, offset = operand.strip("[] ").partition("+")
        found = self.read(base.strip()).astype(np.int64) + int(offset or 0)
        return found & 2**32 - 1 if any(flag.startswith("shared") for flag in flags) else found

    def uniform(self, values):
        [value] = np.unique(values[self.active])
        return int(value)

    def run(self):
        places, end = np.zeros(128, int), len(self.instructions)
        with np.errstate(all="ignore"):
            while (place := places.min()) < end:
                if self.instructions[place].name in _COLLECTIVE and places.max() != place:  # wait for the others
                    free = [p for p in np.unique(places) if p < end and self.instructions[p].name not in _COLLECTIVE]
                    if not free:
                        raise Fault("threads diverge at a collective instruction")
                    place = free[0]
                self.active, op = places == place, self.instructions[place]
                places += self.active
                if op.guard:
                    self.active &= self.read(op.guard) != 0
                if op.name in ("bra", "ret"):
                    places[self.active] = self.labels[op.operands[0]] if op.operands else end
                elif self.active.any() and op.name not in _IGNORED:
                    getattr(self, "on_" + op.name, self.arithmetic)(op, *op.operands)
        self.memory.finish()

    def arithmetic(self, op, result, *operands):
        bits = list(map(self.read, operands))
        if "cc" in op.flags or op.name in ("addc", "madc"):  # libdevice reduces a large angle in several words
            assert op.types == ["u32"]
            first = compute("mul", op.flags, op.types, *bits[:2]) if op.name.startswith("mad") else bits[0] & 2**32 - 1
            total = first + (bits[-1] & 2**32 - 1) + (self.read("%carry") if op.name.endswith("c") else 0)
            self.write(result, total & 2**32 - 1)
            self.write("%carry", total >> 32)
        else:
            self.write(result, compute(op.name, op.flags, op.types, *bits))

    def on_mov(self, op, result, source):
        results, parts = _listed(result), _listed(source)
        width = 8 * TYPES[op.types[0]].itemsize
        size = width // len(parts)
        bits = sum((self.read(part) & 2**size - 1) << size * number for number, part in enumerate(parts))
        for number, name in enumerate(results):
            self.write(name, bits >> width // len(results) * number & 2 ** (width // len(results)) - 1)

    def on_cvta(self, op, result, source):
        self.write(result, self.read(source))

    def on_ld(self, op, result, address):
        if any(flag.startswith("param") for flag in op.flags):
            self.write(result, self.read(address.strip("[]")))
            return
        names, dtype, loaded = _listed(result), TYPES[op.types[0]], np.zeros(128, np.uint64)
        size = len(names) * dtype.itemsize
        data = self.memory.load(self.address(address, op.flags)[self.active], size, THREAD[self.active]).view(dtype)
        for name, column in zip(names, data.T):
            loaded[self.active] = encode(column.copy())
            self.write(name, loaded)

    def on_st(self, op, address, source):
        data = np.stack([decode(self.read(name), TYPES[op.types[0]]) for name in _listed(source)], 1)[self.active]
        self.memory.store(self.address(address, op.flags)[self.active], data.view(np.uint8), THREAD[self.active])

    def on_atom(self, op, result, address, *operands):
        [kind] = op.flags & {"add", "min", "max", "and", "or", "xor", "cas"}
        dtype, olds = TYPES[op.types[0]], np.zeros(128, np.uint64)
        for thread, place in zip(THREAD[self.active], self.address(address, op.flags)[self.active]):
            given = [self.read(operand)[[thread]] for operand in operands]

            def change(old, given=given):
                if kind == "cas":
                    new = given[1] if old.view(dtype) == decode(given[0], dtype) else encode(old.view(dtype))
                else:
                    new = compute(kind, frozenset(), op.types, encode(old.view(dtype)), *given)
                return decode(new, dtype).view(np.uint8)

            [olds[thread]] = encode(self.memory.atomic(place, dtype.itemsize, change).view(dtype))
        self.write(result, olds)

    def on_red(self, op, *operands):
        self.on_atom(op, "_", *operands)

    def on_bar(self, op, *operands):
        if "warp" not in op.flags:
            self.memory.barrier()

    def on_fence(self, op):
        if "async" in op.flags:
            self.memory.fence()

    def on_elect(self, op, results, members):
        self.write(results.split("|")[1], encode(THREAD % 32 == 0))

    def on_shfl(self, op, result, source, lane, *_):
        lane = self.read(lane).astype(int) % 32
        self.write(result, self.read(source)[THREAD ^ lane if "bfly" in op.flags else THREAD // 32 * 32 + lane])

    def on_mbarrier(self, op, *operands):
        place, number = operands[:2] if "init" in op.flags else (*operands, "1")[1:3]
        place, number = self.uniform(self.address(place, op.flags)), self.uniform(self.read(number) & 2**32 - 1)
        if "init" in op.flags:
            self.memory.init_barrier(place, number)
        elif "try_wait" in op.flags:
            self.memory.wait(place, number)
            self.write(operands[0], np.uint64(1))
        else:
            arrivals, expected = (1, number) if "expect_tx" in op.flags else (number, 0)
            for _ in range(self.active.sum() * arrivals):
                self.memory.arrive(place, expected)

    def on_cp(self, op, *operands):
        if op.flags & {"commit_group", "wait_group"}:
            return
        assert self.active.sum() == 1
        near, far = operands[1::-1] if "bulk_group" in op.flags else operands[:2]
        number = lambda operand, kind: self.uniform(decode(self.read(operand), TYPES[kind]))
        source, *starts = re.findall(r"[%\w-]+", far)
        where = [number(x, "s32") for x in reversed(starts)] if "tensor" in op.flags else number(operands[2], "s32")
        barrier = None if "bulk_group" in op.flags else self.uniform(self.address(operands[-1], op.flags))
        self.memory.copy(self.uniform(self.address(near, op.flags)), number(source, "u64"), where, barrier)

    def _matrix(self, descriptor, rows, depth, kind, transposed):
        descriptor, dtype = self.uniform(self.read(descriptor)), TYPES["f32" if kind == "tf32" else kind]
        start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        swizzle, (row, k) = 256 >> (descriptor >> 62), np.indices((rows, depth))
        if transposed:
            width = swizzle // dtype.itemsize
            offsets = row // width * leading + row % width * dtype.itemsize + k // 8 * stride + k % 8 * swizzle
        else:
            offsets = row // 8 * stride + row % 8 * swizzle + k * dtype.itemsize
        data = self.memory.read_async(swizzled(start + offsets, swizzle), dtype.itemsize)
        data = data.view(np.uint32) & 0xFFFFE000 if kind == "tf32" else data
        return data.view(dtype).reshape(rows, depth).astype(np.float64)

    def on_wgmma(self, op, *operands):
        if "mma_async" not in op.flags:
            return
        [(n, k)] = (map(int, found.groups()) for flag in op.flags if (found := re.fullmatch(r"m64n(\d+)k(\d+)", flag)))
        (total, a, b, keep, *_), dtype = operands, TYPES[op.types[0]]
        turned = [int(x) for x in operands[6:]] or [0, 0]
        product = self._matrix(a, 64, k, op.types[1], turned[0]) @ self._matrix(b, n, k, op.types[2], turned[1]).T
        for number, name in enumerate(_listed(total)):
            rows = THREAD // 32 * 16 + THREAD % 32 // 4 + number // 2 % 2 * 8
            columns = number // 4 * 8 + THREAD % 4 * 2 + number % 2
            old = np.where(self.read(keep) != 0, decode(self.read(name), dtype), 0)
            self.write(name, encode((old + product[rows, columns]).astype(dtype)))
