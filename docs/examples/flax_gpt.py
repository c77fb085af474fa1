"""Trains a small byte-level GPT in Flax, once with te_attn and once with Flax's own attention.

Both runs start from the same weights and see the same batches, so the losses should agree.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import te_attn.jax

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 2, 2, 128, 128, 4
TEXT = np.frombuffer(Path(argparse.__file__).read_bytes(), np.uint8)


class GPT(nn.Module):
    attention_fn: object
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, tokens):
        positions = self.param("positions", nn.initializers.zeros, (CONTEXT, WIDTH))
        hidden, mask = nn.Embed(256, WIDTH)(tokens) + positions, nn.make_causal_mask(tokens)
        for _ in range(LAYERS):
            attention = nn.MultiHeadAttention(HEADS, self.dtype, attention_fn=self.attention_fn)
            hidden += attention(nn.LayerNorm()(hidden), mask=mask)
            wide = nn.Dense(4 * WIDTH, dtype=self.dtype)(nn.LayerNorm()(hidden))
            hidden += nn.Dense(WIDTH, dtype=self.dtype)(nn.gelu(wide))
        return nn.Dense(256)(nn.LayerNorm()(hidden))


def train(attention_fn, dtype, steps):
    """The loss at each step."""
    model, optimizer = GPT(attention_fn, dtype), optax.adam(1e-3)
    starts = np.random.default_rng(0).integers(len(TEXT) - CONTEXT, size=(steps, BATCH, 1))
    batches = TEXT[starts + np.arange(CONTEXT + 1)].astype(np.int32)

    def loss_of(weights, text):
        logits = model.apply(weights, text[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()

    @jax.jit
    def step(weights, state, text):
        loss, gradients = jax.value_and_grad(loss_of)(weights, text)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, loss

    weights = initial_weights(model, batches[0, :, :-1])
    state, losses = optimizer.init(weights), []
    for text in batches:
        weights, state, loss = step(weights, state, text)
        losses.append(float(loss))
    return losses


def initial_weights(model, tokens):
    """GPT-2's: small and normal, but for the layer norms' scales."""
    random = np.random.default_rng(0)

    def draw(path, like):
        values = (path[-1].key == "scale") + 0.02 * random.normal(size=like.shape)
        return values.astype(like.dtype)

    return jax.tree.map_with_path(draw, jax.eval_shape(model.init, jax.random.key(0), tokens))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    ours = train(te_attn.jax.flax_attention_fn, dtype, steps)
    theirs = train(nn.dot_product_attention, dtype, steps)
    print(f"{jax.devices()[0].device_kind}, {dtype.dtype}\nstep  te_attn     flax")
    for step in range(0, steps, max(steps // 10, 1)):
        print(f"{step:4} {ours[step]:8.4f} {theirs[step]:8.4f}")
    print(f"The losses differ by at most {np.abs(np.subtract(ours, theirs)).max(initial=0):.1e}.")


if __name__ == "__main__":
    main()
