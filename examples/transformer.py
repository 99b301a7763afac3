"""Trains a transformer block whose attention, norms and loss are safepallas kernels, forwards and backwards.

The batch is sharded over two devices, and no size is a multiple of its block: the sequence has 150 tokens and the
vocabulary 203. At every step the loss and all gradients are compared with those of the same model in plain JAX.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jaxtyping import Float, Float32, Int

import safepallas as sp
from safepallas import In, Out, Scratch

BATCH, LENGTH, WIDTH, HEADS, VOCABULARY = 4, 150, 64, 2, 203
EPSILON = 1e-5


# RMS norm


@sp.safe_kernel(block={"T": 128})
def norm_forward(x: Float[In, "T D"], gain: Float[In, "D"], y: Float[Out, "T D"]):
    y[...] = x[...] * lax.rsqrt(jnp.mean(x[...] ** 2, 1, keepdims=True) + EPSILON) * gain[...]


@sp.safe_kernel(block={"T": 128}, init={"dgain": 0})
def norm_backward(
    x: Float[In, "T D"], gain: Float[In, "D"], dy: Float[In, "T D"], dx: Float[Out, "T D"], dgain: Float[Out, "D"]
):
    scale = lax.rsqrt(jnp.mean(x[...] ** 2, 1, keepdims=True) + EPSILON)
    unit, dunit = x[...] * scale, dy[...] * gain[...]
    dx[...] = scale * (dunit - unit * jnp.mean(dunit * unit, 1, keepdims=True))
    dgain[...] += (dy[...] * unit).sum(0)  # rows past the end of the sequence are skipped


@jax.custom_vjp
def norm(x, gain):
    return norm_forward(x, gain)


norm.defvjp(lambda x, gain: (norm(x, gain), (x, gain)), lambda saved, dy: norm_backward(*saved, dy))


# Causal flash attention, for one head

TILES = {"Q": 128, "S": 128}


def scores(q, k):
    visible = sp.index("S")[None, :] <= sp.index("Q")[:, None]
    return jnp.where(visible, q[...] @ k[...].T * sp.size("D") ** -0.5, -jnp.inf)


@sp.safe_kernel(block=TILES, steps={"S": lambda Q: (0, Q + 1)}, init={"top": -np.inf, "weight": 0, "acc": 0})
def attention_forward(
    q: Float[In, "Q D"],
    k: Float[In, "S D"],
    v: Float[In, "S D"],
    o: Float[Out, "Q D"],
    log_weight: Float32[Out, "Q 1"],
    top: Float32[Scratch, "Q 1"],
    weight: Float32[Scratch, "Q 1"],
    acc: Float32[Scratch, "Q D"],
):
    s = scores(q, k)
    new_top = jnp.maximum(top[...], s.max(1, keepdims=True))
    p, decay = jnp.exp(s - new_top), jnp.exp(top[...] - new_top)
    weight[...] = weight[...] * decay + p.sum(1, keepdims=True)
    acc[...] = acc[...] * decay + p @ v[...]
    top[...] = new_top

    @sp.when(sp.is_last("S"))
    def _():
        o[...] = acc[...] / weight[...]
        log_weight[...] = top[...] + jnp.log(weight[...])


def probabilities_and_slopes(q, k, v, o, log_weight, do):
    p = jnp.exp(scores(q, k) - log_weight[...])
    return p, p * (do[...] @ v[...].T - (do[...] * o[...]).sum(1, keepdims=True)) * sp.size("D") ** -0.5


@sp.safe_kernel(block=TILES, init={"dq": 0})
def attention_backward_q(
    q: Float[In, "Q D"],
    k: Float[In, "S D"],
    v: Float[In, "S D"],
    o: Float[In, "Q D"],
    log_weight: Float32[In, "Q 1"],
    do: Float[In, "Q D"],
    dq: Float[Out, "Q D"],
):
    dq[...] += probabilities_and_slopes(q, k, v, o, log_weight, do)[1] @ k[...]


@sp.safe_kernel(block=TILES, init={"dk": 0, "dv": 0})
def attention_backward_kv(
    q: Float[In, "Q D"],
    k: Float[In, "S D"],
    v: Float[In, "S D"],
    o: Float[In, "Q D"],
    log_weight: Float32[In, "Q 1"],
    do: Float[In, "Q D"],
    dk: Float[Out, "S D"],
    dv: Float[Out, "S D"],
):
    p, slopes = probabilities_and_slopes(q, k, v, o, log_weight, do)
    dk[...] += slopes.T @ q[...]
    dv[...] += p.T @ do[...]


@jax.custom_vjp
def attention(q, k, v):
    return attention_forward(q, k, v)[0]


def _attention_and_saved(q, k, v):
    o, log_weight = attention_forward(q, k, v)
    return o, (q, k, v, o, log_weight)


attention.defvjp(
    _attention_and_saved, lambda saved, do: (attention_backward_q(*saved, do), *attention_backward_kv(*saved, do))
)


# Cross entropy, streamed over the vocabulary


@sp.safe_kernel(block={"T": 128, "V": 128}, init={"top": -np.inf, "weight": 0, "chosen": 0})
def loss_forward(
    logits: Float[In, "T V"],
    labels: Int[In, "T 1"],
    loss: Float32[Out, "T 1"],
    log_weight: Float32[Out, "T 1"],
    top: Float32[Scratch, "T 1"],
    weight: Float32[Scratch, "T 1"],
    chosen: Float32[Scratch, "T 1"],
):
    new_top = jnp.maximum(top[...], logits[...].max(1, keepdims=True))
    weight[...] = weight[...] * jnp.exp(top[...] - new_top) + jnp.exp(logits[...] - new_top).sum(1, keepdims=True)
    chosen[...] += jnp.where(sp.index("V") == labels[...], logits[...], 0).sum(1, keepdims=True)
    top[...] = new_top

    @sp.when(sp.is_last("V"))
    def _():
        log_weight[...] = top[...] + jnp.log(weight[...])
        loss[...] = log_weight[...] - chosen[...]


@sp.safe_kernel(block={"T": 128, "V": 128})
def loss_backward(
    logits: Float[In, "T V"],
    labels: Int[In, "T 1"],
    log_weight: Float32[In, "T 1"],
    dloss: Float32[In, "T 1"],
    dlogits: Float[Out, "T V"],
):
    dlogits[...] = dloss[...] * (jnp.exp(logits[...] - log_weight[...]) - (sp.index("V") == labels[...]))


@jax.custom_vjp
def cross_entropy(logits, labels):
    return loss_forward(logits, labels)[0]


def _loss_and_saved(logits, labels):
    loss, log_weight = loss_forward(logits, labels)
    return loss, (logits, labels, log_weight)


cross_entropy.defvjp(_loss_and_saved, lambda saved, dloss: (loss_backward(*saved, dloss), None))


# The same three in plain JAX


def plain_norm(x, gain):
    return x * lax.rsqrt(jnp.mean(x**2, 1, keepdims=True) + EPSILON) * gain


def plain_attention(q, k, v):
    return jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T * q.shape[1] ** -0.5, -jnp.inf)) @ v


def plain_cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels, 1)


KERNELS, PLAIN = (norm, attention, cross_entropy), (plain_norm, plain_attention, plain_cross_entropy)


# The model


def initial_weights(rng):
    shapes = {"embed": (VOCABULARY, WIDTH), "qkv": (WIDTH, 3 * WIDTH), "mix": (WIDTH, WIDTH)}
    shapes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH), "read": (WIDTH, VOCABULARY)}
    weights = {name: rng.normal(0, WIDTH**-0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    return weights | {f"gain{number}": np.ones(WIDTH, np.float32) for number in range(3)}


def sequence_loss(layers, w, tokens):
    norm, attention, cross_entropy = layers
    x = w["embed"][tokens[:-1]]
    q, k, v = (norm(x, w["gain0"]) @ w["qkv"]).reshape(LENGTH, 3, HEADS, -1).swapaxes(0, 1)
    x += jax.vmap(attention, 1, 1)(q, k, v).reshape(LENGTH, WIDTH) @ w["mix"]
    x += jax.nn.gelu(norm(x, w["gain1"]) @ w["up"]) @ w["down"]
    return cross_entropy(norm(x, w["gain2"]) @ w["read"], tokens[1:, None]).mean()


def batch_loss(layers, weights, tokens):
    return jax.vmap(partial(sequence_loss, layers, weights))(tokens).mean()


def sharded_loss(mesh):
    def one_shard(weights, tokens):
        # A `custom_vjp` must give each gradient the type of its argument, and gradients differ between shards.
        return lax.pmean(batch_loss(KERNELS, lax.pcast(weights, "batch", to="varying"), tokens), "batch")

    return jax.shard_map(one_shard, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P())


def batch_of_tokens(rng):
    """Each sequence counts upwards from a random start, which one block can learn."""
    return ((rng.integers(0, VOCABULARY, (BATCH, 1)) + np.arange(LENGTH + 1)) % VOCABULARY).astype(np.int32)


def train(steps=20):
    """Returns the loss at each step, and the largest relative difference from plain JAX in any loss or gradient."""
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    ours = jax.jit(jax.value_and_grad(sharded_loss(mesh)))
    plain = jax.jit(jax.value_and_grad(partial(batch_loss, PLAIN)))
    rng, losses, worst = np.random.default_rng(0), [], 0.0
    weights = initial_weights(rng)
    for step in range(steps):
        tokens = batch_of_tokens(rng)
        (loss, gradients), wanted = jax.device_get((ours(weights, tokens), plain(weights, tokens)))
        for got, expected in zip(jax.tree.leaves((loss, gradients)), jax.tree.leaves(wanted)):
            worst = np.maximum(worst, np.abs(got - expected).max() / np.abs(expected).max())
        weights = jax.tree.map(lambda w, g: w - 0.5 * g, weights, gradients)
        losses.append(float(loss))
        if step % 5 == 0 or step == steps - 1:
            print(f"step {step:2}: loss {loss:.4f}, plain JAX {wanted[0]:.4f}")
    return losses, float(worst)


def main():
    with jax.default_matmul_precision("highest"):
        losses, worst = train()
    print(f"The largest relative difference in any loss or gradient is {worst:.1e}.")
    assert worst < 1e-4 and losses[-1] < losses[0] / 2


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    main()
