"""Seeds for the kernels, and their dropout pattern in jnp. csrc/common/dropout.h defines it."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_ROUNDS = 7
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_FIRST_KEY, _KEY_STEP = (0x243F6A88, 0x85A308D3), (0x9E3779B9, 0xBB67AE85)


def draw_seeds(rng: Array, batch: tuple[int, ...], heads: int, sequences: int) -> Array:
    """[*batch, heads, 2], for `sequences` in each batch entry.

    A kernel adds its own head and sequence to the words of its first seed. So a shard, which gets
    a slice of these, drops as the whole would.
    """
    # A key's own data would not do: the second sequence of key 0 would be the first of key 1.
    low, high = jax.random.bits(rng, (2,), jnp.uint32)
    entries = jnp.arange(math.prod(batch), dtype=jnp.uint32).reshape(*batch, 1)
    words = low + jnp.arange(heads, dtype=jnp.uint32), high + entries * np.uint32(sequences)
    return jnp.stack(jnp.broadcast_arrays(*words), axis=-1)


def keeps(low: Array, high: Array, query: Array, key: Array, rate: float) -> Array:
    """Whether the score at each pair of positions is kept. All four broadcast, and are uint32."""
    words = _philox(_cell(key), low, _cell(query), high)
    dither = words[0] ^ words[1] ^ words[2] ^ words[3]
    threshold = (np.uint32((1 - rate) * 2**31) + (dither >> 8)) >> 24
    word = sum(each * (_slot(query) == slot).astype(jnp.uint32) for slot, each in enumerate(words))
    return (word >> 8 * _slot(key) & 0x7F) + threshold >= 128


def _cell(position: Array) -> Array:
    return (position >> 4) * 4 + (position >> 1 & 3)


def _slot(position: Array) -> Array:
    return position & 1 | position >> 2 & 2


def _philox(*counter: Array) -> tuple[Array, ...]:
    first, second = (np.uint32(multiplier) for multiplier in _MULTIPLIERS)
    words = tuple(jnp.broadcast_arrays(*counter))
    for index in range(_ROUNDS):
        low, high = (
            np.uint32((start + index * step) % 2**32)
            for start, step in zip(_FIRST_KEY, _KEY_STEP, strict=True)
        )
        words = (
            _high_word(words[2], second) ^ words[1] ^ low,
            words[2] * second,
            _high_word(words[0], first) ^ words[3] ^ high,
            words[0] * first,
        )
    return words


def _high_word(x: Array, multiplier: np.uint32) -> Array:
    """Of the 64-bit product, which JAX by default has no type for."""
    x_low, x_high = x & 0xFFFF, x >> 16
    low, high = np.uint32(multiplier & 0xFFFF), np.uint32(multiplier >> 16)
    middle = x_high * low + (x_low * low >> 16)
    return x_high * high + (middle >> 16) + (x_low * high + (middle & 0xFFFF) >> 16)
