"""Imports the TPU's generator. A key for it is held as its two uint32 words; any other kind of key is left to JAX."""

from typing import TYPE_CHECKING, Any

import numpy as np

from safepallas import _jax
from safepallas.ir.program import Atom, const
from safepallas.trace.memory import Unsupported
from safepallas.trace.values import foreign, rule

if TYPE_CHECKING:
    from safepallas.trace.importer import Importer

WORD = np.dtype(np.uint32)


def _words(im: Importer, key: Atom) -> list[Atom]:
    return [im.b.reshape(im.b.slice(key, 1, number, 1), ()) for number in range(2)]


def _key(im: Importer, words: Any) -> Atom:
    return im.b.concatenate([im.b.broadcast(im.b.convert(word, WORD), (1, 1)) for word in words], 1)


def _is_tpu_key(eqn: Any) -> bool:
    keys = [var.aval for var in (*eqn.invars, *eqn.outvars) if _jax.tpu_key_kind(var.aval.dtype)]
    if any(key.shape for key in keys):
        raise Unsupported("an array of Pallas keys")
    return bool(keys)


@rule("prng_seed")
def _seed_generator(im: Importer, eqn: Any, *seeds: Atom) -> None:
    im.b.effect("prng_seed", _words(im, *seeds) if _is_tpu_key(eqn) else seeds)


@rule("prng_random_bits")
def _draw(im: Importer, eqn: Any) -> Atom:
    return im.b.emit("prng_bits", [], tuple(eqn.outvars[0].aval.shape), eqn.outvars[0].aval.dtype)


@rule("prng_split")
def _split_key(im: Importer, eqn: Any, key: Atom) -> list[Atom]:
    return _words(im, key)


@rule("prng_join")
def _join_key(im: Importer, eqn: Any, *words: Atom) -> Atom:
    return _key(im, words)


@rule("random_wrap", "random_unwrap")
def _wrap(im: Importer, eqn: Any, x: Atom) -> Any:
    return x if _is_tpu_key(eqn) else foreign(im, eqn, x)


@rule("random_seed")
def _new_key(im: Importer, eqn: Any, seed: Atom) -> Any:
    return _key(im, [seed, seed]) if _is_tpu_key(eqn) else foreign(im, eqn, seed)


@rule("random_fold_in")
def _fold_in(im: Importer, eqn: Any, key: Atom, data: Atom) -> Any:
    if not _is_tpu_key(eqn):
        return foreign(im, eqn, key, data)
    b, (first, second) = im.b, _words(im, key)
    second = b.add(second, data)  # then one round of threefry, so that the key is the one that Pallas makes
    first = b.add(first, second)
    rotated = b.apply("or", b.apply("shift_left", second, 13), b.apply("shift_right_logical", second, const(19, WORD)))
    return _key(im, [first, b.apply("xor", first, rotated)])


@rule("random_bits")
def _bits(im: Importer, eqn: Any, key: Atom) -> Any:
    if not _is_tpu_key(eqn):
        return foreign(im, eqn, key)
    if len(eqn.outvars) > 1:
        raise Unsupported("several streams from a Pallas key")
    if _jax.tpu_key_kind(eqn.invars[0].aval.dtype) == "seeded":
        im.b.effect("prng_seed", _words(im, key))
    out = eqn.outvars[0].aval
    return im.b.convert(im.b.emit("prng_bits", [], tuple(out.shape), np.dtype(np.int32)), out.dtype)
