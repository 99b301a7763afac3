"""The primitives in inline MLIR. `twins` says what each one means.

Every access is a volatile instruction, so LLVM keeps accesses and barriers in the order in which they were emitted.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from safepallas import _jax_gpu
from safepallas._jax_gpu import arith, ir, llvm, utils, vector
from safepallas.backends.gpu.machine import THREADS, WARP
from safepallas.backends.gpu.primitives import Address, Array, Operand
from safepallas.ir.numerics import is_float
from safepallas.ir.program import INT, Shape

_PER_THREAD = plgpu.Layout.TILED(
    plgpu.Tiling(((THREADS,), (WARP,), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)
_UNIFORM = plgpu.Layout.WG_SPLAT(())
_FLOAT_SUMS = {
    "float16": ("noftz.f16", "h"),
    "bfloat16": ("noftz.bf16", "h"),
    "float32": ("f32", "r"),
    "float64": ("f64", "l"),
}


def _int(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def _effect(text: str, inputs: Sequence[Any] = (), constraints: str = "") -> None:
    llvm.inline_asm(ir.Type.parse("!llvm.void"), inputs, text, constraints, has_side_effects=True)


def _call(
    body: Callable[..., Any],
    values: Sequence[Array] = (),
    result: tuple[Shape, Any] | None = None,
    refs: Sequence[tuple[Any, Any]] = (),
) -> Array:
    """Inlines `body(*refs, *values)`. It sees each value as a NumPy array of registers, and returns one."""
    layout = lambda shape: _PER_THREAD if shape else _UNIFORM
    types = [*(ref_type for _, ref_type in refs), *(layout(np.shape(x)) for x in values)]
    returns = result and plgpu.ShapeDtypeStruct(
        (*result[0], THREADS) if result[0] else (), result[1], layout(result[0])
    )

    @plgpu.inline_mgpu(arg_types=types, return_type=returns)
    def primitive(_: Any, *args: Any) -> Any:
        registers = body(*args[: len(refs)], *(x.registers.reshape(x.shape[:-1]) for x in args[len(refs) :]))
        if returns:
            fragments = returns.layout.to_mgpu()
            registers = np.reshape(registers, fragments.registers_shape(returns.shape))
            return mgpu.FragmentedArray(
                _registers=registers, _layout=fragments, _is_signed=utils.is_signed(returns.dtype)
            )

    return primitive(*(ref for ref, _ in refs), *values)


def _array(registers: Sequence[Any]) -> np.ndarray:
    return np.fromiter(registers, object, len(registers))


def _scalar(register: Any, lane: int = 0) -> Any:
    """Mosaic keeps each register of an array in a vector of one element."""
    return vector.extract(register, [], [lane]) if isinstance(register.type, ir.VectorType) else register


def _register(scalar: Any) -> Any:
    return vector.broadcast(ir.VectorType.get((1,), scalar.type), scalar)


def thread() -> Array:
    """The thread's number. It is opaque, or LLVM would hoist every address and guard out of loops, and spill them."""

    def body() -> np.ndarray:
        return _array([_register(llvm.inline_asm(_int(32), [], "mov.u32 $0, %tid.x;", "=r", has_side_effects=True))])

    return _call(body, result=((1,), INT))


def numbers(table: np.ndarray) -> Array:
    body = lambda: _array([_register(mgpu.c(int(number), _int(32))) for number in table.flat])
    return _call(body, result=(table.shape, INT))


def spread(x: Array, registers: Shape) -> Array:
    def body(old: np.ndarray) -> np.ndarray:
        return np.broadcast_to(_array([_register(old.item())]) if registers and not old.ndim else old, registers).copy()

    return _call(body, [x], (registers, x.dtype))


def shuffle(x: Array, distance: int) -> Array:
    def exchange(scalar: Any) -> Any:
        bits = utils.bitcast(scalar, _int(utils.bitwidth(scalar.type)))
        return _register(utils.bitcast(utils.shfl_bfly(bits, distance), scalar.type))

    body = lambda old: _array([exchange(_scalar(register)) for register in old.flat])
    return _call(body, [x], (x.shape[:-1], x.dtype))


def library(name: str, meaning: Callable[..., Array], *inputs: Array) -> Array:
    """Calls a function of CUDA's libdevice whose operands and result all have one type."""

    def body(*arrays: np.ndarray) -> np.ndarray:
        rows = zip(*(array.flat for array in arrays))
        results = [_jax_gpu.call_external(name, [_scalar(register) for register in row]) for row in rows]
        return _array([_register(result) for result in results] if arrays[0].ndim else results)

    return _call(body, inputs, (np.shape(inputs[0])[:-1], inputs[0].dtype))


def _ref(address: Address, write: bool) -> list[tuple[Any, Any]]:
    return [(address.ref, _jax_gpu.ref_type(address.transforms, write))]


def _pointers(address: Address, vectors: Shape, ref: Any, *arrays: np.ndarray) -> Iterator[tuple[Any, Any, int]]:
    """For each vector: its guard, a pointer, and a constant number of bytes to add to that."""
    itemsize, base, known = np.dtype(address.ref.dtype).itemsize, utils.memref_ptr(ref), {}
    columns = (np.broadcast_to(array, vectors).flat for array in (address.offsets, *arrays))
    for offset, guard, *terms in zip(*columns):
        if (key := tuple(terms)) not in known:
            known[key] = base
            for term, stride in zip(terms, address.strides):
                step = arith.muli(arith.extsi(_int(64), _scalar(term)), mgpu.c(stride * itemsize, _int(64)))
                known[key] = utils.getelementptr(known[key], [step], _int(8))
        pointer, constant = known[key], int(offset) * itemsize
        if abs(constant) >= 2**31:  # too far for an immediate
            pointer, constant = utils.getelementptr(pointer, [mgpu.c(constant, _int(64))], _int(8)), 0
        yield _scalar(guard), pointer, constant


def _space(ref: Any) -> tuple[str, int, str]:
    """PTX's name for the ref's memory, the bits in an address, and its register constraint."""
    return ("global", 64, "l") if ir.MemRefType(ref.type).memory_space is None else ("shared", 32, "r")


def _words(address: Address, first: int) -> tuple[int, int, str, str]:
    """How a vector travels: the count and bits of its registers, PTX's name for them, and their operands."""
    bits = 8 * address.width * np.dtype(address.ref.dtype).itemsize
    count, operands = max(1, bits // 32), [f"${first + word}" for word in range(max(1, bits // 32))]
    if count == 1:
        return 1, max(16, bits), f"b{bits}", operands[0]  # PTX has no 8-bit registers
    return count, 32, f"v{count}.b32", "{" + ", ".join(operands) + "}"


def fetch(address: Address, registers: Shape, constant: bool) -> Array:
    """`constant` says that nothing writes the ref while the kernel runs."""
    dtype, width = np.dtype(address.ref.dtype), address.width
    vectors = (*registers[:-1], registers[-1] // width) if registers else ()
    count, bits, kind, operands = _words(address, 0)

    def body(ref: Any, *arrays: np.ndarray) -> np.ndarray:
        (space, pointer_bits, code), word, lanes = _space(ref), _int(bits), []
        returns = word if count == 1 else llvm.StructType.get_literal([word] * count)
        constraints = ",".join([*["=r" if bits == 32 else "=h"] * count, "b", code, *map(str, range(count))])
        for guard, pointer, offset in _pointers(address, vectors, ref, *arrays):
            text = f"@${count} ld.{space}{'.nc' if constant else ''}.{kind} {operands}, [${count + 1}+{offset}];"
            inputs = [guard, llvm.ptrtoint(_int(pointer_bits), pointer), *[mgpu.c(0, word)] * count]
            loaded = llvm.inline_asm(returns, inputs, text, constraints, has_side_effects=True)
            words = [loaded] if count == 1 else [llvm.extractvalue(word, loaded, [i]) for i in range(count)]
            words = [arith.trunci(_int(8), loaded)] if kind == "b8" else words
            packed = vector.from_elements(ir.VectorType.get((count,), words[0].type), words)
            packed = vector.bitcast(ir.VectorType.get((width,), _int(8 * dtype.itemsize)), packed)
            lanes += [utils.bitcast(_scalar(packed, lane), utils.dtype_to_ir_type(dtype)) for lane in range(width)]
        return _array([_register(lane) for lane in lanes] if registers else lanes)

    return _call(body, [address.guard, *address.terms], (registers, dtype), _ref(address, False))


def put(address: Address, value: Array) -> None:
    width, lane_bits = address.width, 8 * value.dtype.itemsize
    vectors = (*value.shape[:-2], value.shape[-2] // width)
    count, bits, kind, operands = _words(address, 2)

    def body(ref: Any, registers: np.ndarray, *arrays: np.ndarray) -> None:
        space, pointer_bits, code = _space(ref)
        constraints = ",".join(["b", code, *["r" if bits == 32 else "h"] * count])
        for lanes, (guard, pointer, offset) in zip(
            registers.reshape(-1, width), _pointers(address, vectors, ref, *arrays)
        ):
            elements = [utils.bitcast(_scalar(lane), _int(lane_bits)) for lane in lanes]
            packed = vector.from_elements(ir.VectorType.get((width,), _int(lane_bits)), elements)
            packed = vector.bitcast(ir.VectorType.get((count,), _int(width * lane_bits // count)), packed)
            words = [_scalar(packed, word) for word in range(count)]
            words = [arith.extui(_int(16), words[0])] if kind == "b8" else words
            text = f"@$0 st.{space}.{kind} [$1+{offset}], {operands};"
            inputs = [guard, llvm.ptrtoint(_int(pointer_bits), pointer), *words]
            _effect(text, inputs, constraints)

    _call(body, [value, address.guard, *address.terms], refs=_ref(address, True))


def _add_floats(ref: Any, dtype: np.dtype, guard: Any, pointer: Any, offset: int, value: Any) -> None:
    """LLVM would use a compare-and-swap loop, since this instruction flushes a subnormal float32 (jax 0.12)."""
    (space, pointer_bits, code), (kind, constraint) = _space(ref), _FLOAT_SUMS[dtype.name]
    inputs = [guard, llvm.ptrtoint(_int(pointer_bits), pointer), utils.bitcast(value, _int(8 * dtype.itemsize))]
    _effect(f"@$0 red.relaxed.gpu.{space}.add.{kind} [$1+{offset}], $2;", inputs, f"b,{code},{constraint}")


def update(address: Address, value: Array, kind: str) -> None:
    """An atomic. LLVM makes a compare-and-swap loop of those that the hardware lacks."""
    names = {"sum": "add", "and": "_and", "or": "_or", "xor": "_xor"}
    if is_float(value.dtype):
        names |= {"max": "fmaximum", "min": "fminimum"}
    elif jnp.issubdtype(value.dtype, jnp.unsignedinteger):
        names |= {"max": "umax", "min": "umin"}
    operation = getattr(llvm.AtomicBinOp, names.get(kind, kind))

    def body(ref: Any, registers: np.ndarray, *arrays: np.ndarray) -> None:
        places = _pointers(address, registers.shape, ref, *arrays)
        for lane, (guard, pointer, offset) in zip(map(_scalar, registers.flat), places):
            if kind == "sum" and is_float(value.dtype):
                _add_floats(ref, value.dtype, guard, pointer, offset, lane)
                continue
            with mgpu.when(guard):
                pointer = utils.getelementptr(pointer, [mgpu.c(offset, _int(64))], _int(8))
                if _space(ref)[0] == "global":
                    pointer = llvm.addrspacecast(llvm.PointerType.get(1), pointer)
                llvm.atomicrmw(operation, pointer, lane, llvm.AtomicOrdering.monotonic, syncscope="device")

    _call(body, [value, address.guard, *address.terms], refs=_ref(address, True))


def barrier(fence: bool) -> None:
    """Waits for all threads. With `fence`, their accesses to shared memory also precede later TMA and `wgmma`."""
    if fence:
        plgpu.commit_smem()
    else:
        _call(mgpu.warpgroup_barrier)


def _tiles(ref: Any, transposed: bool) -> Any:
    """Strips as the tiles of 8 rows that Mosaic builds a descriptor from."""
    tiles = mgpu.memref_unfold(ref, 1, (None, 8))  # strip, band, row, column
    return mgpu.memref_transpose(tiles, (0, 1, 3, 2) if transposed else (1, 0, 2, 3))


def wgmma(total: Array, *pairs: tuple[Operand, Operand]) -> Array:
    """Adds the product of each pair to `total`, which is in the matrix layout, and waits for the result."""
    operands = [operand for pair in pairs for operand in pair]
    swizzle = operands[0].ref.shape[-1] * np.dtype(operands[0].ref.dtype).itemsize
    shape = (64 * total.shape[0], 8 * total.shape[1])

    def body(*args: Any) -> np.ndarray:
        layout, tiles = _jax_gpu.ACCUMULATOR_LAYOUT, [_tiles(ref, x.transposed) for ref, x in zip(args, operands)]
        assert math.prod(layout.registers_shape(shape)) == args[-1].size
        registers, signed = args[-1].reshape(layout.registers_shape(shape)), utils.is_signed(total.dtype)
        accumulator = mgpu.WGMMAAccumulator.from_registers(
            mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)
        )
        for a, b in zip(tiles[::2], tiles[1::2]):
            accumulator = mgpu.wgmma(accumulator, a, b, swizzle=swizzle)
        _effect("wgmma.commit_group.sync.aligned;")
        _effect("wgmma.wait_group.sync.aligned 0;")
        return mgpu.optimization_barrier(accumulator.value).registers  # no use of the result may precede the wait

    strips = _jax_gpu.ref_type(_jax_gpu.swizzled(swizzle), False)
    return _call(body, [total], (total.shape[:-1], total.dtype), [(operand.ref, strips) for operand in operands])
