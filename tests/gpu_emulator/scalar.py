"""PTX's arithmetic instructions. A register holds its bits in a uint64, one for each thread."""

import ml_dtypes
import numpy as np

TYPES = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}") for kind, code in zip("bus", "uui") for bits in (8, 16, 32, 64)
}
TYPES |= {"f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8"), "bf16": np.dtype(ml_dtypes.bfloat16)}
TYPES["pred"] = np.dtype(bool)


def decode(bits, dtype):
    return bits != 0 if dtype.kind == "b" else bits.astype(f"u{dtype.itemsize}").view(dtype)


def encode(x):
    """Signed integers are extended, as they are in a wider register."""
    return x.astype(np.uint64) if x.dtype.kind in "bi" else x.view(f"u{x.dtype.itemsize}").astype(np.uint64)


def _is_float(dtype):
    return dtype.kind not in "biu"


def _round(x, dtype, flags):
    """From float64, in the direction that the flags ask for."""
    near = x.astype(dtype)
    if not flags & {"rm", "rp", "rz"}:
        return near
    target = np.zeros_like(x) if "rz" in flags else np.full_like(x, np.inf if "rp" in flags else -np.inf)
    overshot = np.where(target > x, near < x, near > x)
    return np.where(overshot, np.nextafter(near, target.astype(dtype)), near)


def _convert(flags, new, x):
    if _is_float(x.dtype):
        x = x.astype(np.float64)
        for flag, function in (("rni", np.rint), ("rzi", np.trunc), ("rmi", np.floor), ("rpi", np.ceil)):
            x = function(x) if flag in flags else x
        if not _is_float(new):
            return np.clip(np.nan_to_num(x), np.iinfo(new).min, np.iinfo(new).max).astype(new)
        return _round(np.clip(np.nan_to_num(x), 0, 1) if "sat" in flags else x, new, flags)
    return _round(x.astype(np.float64), new, flags) if _is_float(new) else x.astype(new)


def _compare(flags, x, y):
    tests = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
    tests |= {"ge": np.greater_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
    unordered = (x != x) | (y != y)
    if flags & {"nan", "num"}:
        return unordered ^ ("num" in flags)
    [flag] = (flag for flag in flags if flag[:2] in tests)
    return np.where(unordered, len(flag) == 3, tests[flag[:2]](x, y))


def _product(flags, x, y):
    if "wide" in flags or ("hi" in flags and x.dtype.itemsize < 8):
        wide = x.astype(f"{x.dtype.kind}{2 * x.dtype.itemsize}") * y
        return wide if "wide" in flags else (wide >> 8 * x.dtype.itemsize).astype(x.dtype)
    return (x.astype(object) * y.astype(object) >> 64).astype(x.dtype) if "hi" in flags else x * y


def _permute(x, y, selector):
    pool, result = x | y << 32, 0
    for byte in range(4):
        choice = selector >> 4 * byte & 15
        picked = pool >> 8 * (choice & 7) & 255
        result |= np.where(choice & 8, (picked >> 7) * 255, picked) << 8 * byte
    return result


_FLOAT = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs,
    "fma": lambda x, y, z: x * y + z, "rcp": np.reciprocal, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "min": np.fmin, "max": np.fmax,
    "copysign": lambda sign, x: np.copysign(x, sign),
}  # fmt: skip
_INTEGER = {
    "add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "rem": np.fmod,
    "div": lambda x, y: (x - np.fmod(x, y)) // y, "popc": lambda x: np.bitwise_count(x).astype(np.uint32),
    "brev": lambda x: np.array([int(f"{n:0{8 * x.itemsize}b}"[::-1], 2) for n in x], x.dtype),
    "clz": lambda x: np.array([8 * x.itemsize - int(n).bit_length() for n in x], np.uint32),
}  # fmt: skip


def compute(name, flags, types, *bits):
    """The bits of the result."""
    if types[0].endswith("x2"):  # two 16-bit floats to a register
        if name == "cvt":
            high, low = (compute(name, flags, [types[0][:-2], types[1]], x) for x in bits)
        else:
            high, low = (compute(name, flags, [types[0][:-2]], *(x >> shift for x in bits)) for shift in (16, 0))
        return high << 16 | low
    dtype = TYPES[types[-1]]
    width, x = 8 * dtype.itemsize, [decode(operand, dtype) for operand in bits]
    if name == "cvt":
        return encode(_convert(flags, TYPES[types[0]], x[0]))
    if name == "selp":
        return np.where(bits[2] != 0, bits[0], bits[1])
    if name == "setp":
        result = _compare(flags, *x[:2])
        return encode(_INTEGER[min(flags & {"and", "or", "xor"})](result, bits[2] != 0) if bits[2:] else result)
    if _is_float(dtype):
        function = {"min": np.minimum, "max": np.maximum}[name] if "NaN" in flags else _FLOAT[name]
        exact = function(*(operand.astype(np.float64) for operand in x))
        return encode(_round(np.clip(np.nan_to_num(exact), 0, 1) if "sat" in flags else exact, dtype, flags))
    if name in ("mul", "mad"):
        product = _product(flags, *x[:2])
        return encode(product + decode(bits[2], product.dtype) if name == "mad" else product)
    if name in ("shl", "shr"):
        amount = np.minimum(bits[1] & 2**32 - 1, width).astype(dtype)
        return encode(x[0] << amount if name == "shl" else x[0] >> amount)
    if name == "bfind":
        length = np.array([int(n).bit_length() for n in x[0]])
        return encode(np.where(length > 0, width - length if "shiftamt" in flags else length - 1, -1))
    words = [operand & 2**width - 1 for operand in bits]
    if name == "shf":
        amount, pair = words[2] & 31 if "wrap" in flags else np.minimum(words[2], 32), words[0] | words[1] << 32
        return pair << amount >> 32 if "l" in flags else pair >> amount & 2**32 - 1
    if name == "bfe":
        start, length = (operand.astype(np.int64) & 255 for operand in bits[1:])
        return encode(x[0] << (width - start - length).astype(dtype) >> (width - length).astype(dtype))
    if name == "bfi":
        field = (1 << words[3]) - 1 << words[2]
        return words[1] & ~field | words[0] << words[2] & field
    return _permute(*words) if name == "prmt" else encode(_INTEGER[name](*x))
