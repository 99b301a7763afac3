"""Each kernel of `examples/gallery`, with its file's ragged example and `jnp` reference."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import jax
import numpy as np

import safepallas as sp
from examples.gallery import (
    adamw,
    cross_entropy,
    dropout,
    embedding,
    flash_attention,
    grouped_matmul,
    paged_attention,
    quantized_matmul,
    recurrence,
    rms_norm,
    rotary,
    split_k_matmul,
    stencil,
)


@dataclass(frozen=True)
class Case:
    kernel: sp.Kernel
    arguments: tuple
    reference: Callable
    """Takes the arguments."""
    statics: dict = field(default_factory=dict)
    tolerance: float = 1e-4

    @cached_property
    def expected(self):
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.tree.map(np.asarray, jax.jit(self.reference)(*self.arguments))

    def check(self, got):
        for one, wanted in zip(jax.tree.leaves(got), jax.tree.leaves(self.expected), strict=True):
            assert (one.shape, one.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(one, wanted, rtol=self.tolerance, atol=self.tolerance, equal_nan=False)


def _whole(module, kernel, **options):
    return Case(kernel, tuple(module.example()), module.reference, **options)


_x, _gain, _dy = rms_norm.example()
_table, _ids, _do = embedding.example()
_rows, _weights, _sizes = grouped_matmul.example()

GALLERY = {
    "rms_norm": Case(rms_norm.forward, (_x, _gain), rms_norm.reference),
    "rms_norm_backward": Case(
        rms_norm.backward, (_x, _gain, _dy), lambda x, gain, dy: jax.vjp(rms_norm.reference, x, gain)[1](dy)
    ),
    "cross_entropy": _whole(cross_entropy, cross_entropy.cross_entropy),
    "flash_attention": _whole(flash_attention, flash_attention.flash_attention),
    "paged_attention": _whole(paged_attention, paged_attention.paged_attention),
    "grouped_matmul": Case(
        grouped_matmul.by_offsets,
        (_rows, _weights, np.r_[0, _sizes.cumsum()].astype(np.int32)),
        lambda x, w, offsets: grouped_matmul.reference(x, w, offsets[1:] - offsets[:-1]),
    ),
    "quantized_matmul": _whole(quantized_matmul, quantized_matmul.quantized_matmul),
    "stencil": _whole(stencil, stencil.laplacian),
    "embedding": Case(embedding.lookup, (_table, _ids), embedding.reference, tolerance=0),
    "embedding_backward": Case(
        embedding.scatter_add,
        (_ids, _do),
        lambda ids, do: jax.vjp(embedding.reference, _table, ids)[1](do)[0],
        {"V": len(_table)},
    ),
    "adamw": _whole(adamw, adamw.adamw),
    "rotary": _whole(rotary, rotary.rotary, tolerance=1e-3),
    "dropout": _whole(dropout, dropout.dropout),
    "recurrence": _whole(recurrence, recurrence.recurrence),
    "split_k_matmul": _whole(split_k_matmul, split_k_matmul.split_k_matmul),
}
