"""Inputs and comparisons that the tests of te_attn.jax share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

ON_BOTH = pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
# Of a result's largest element. bfloat16 rounds to 2^-8 of each.
TOLERANCES = {"float32": 2e-5, "bfloat16": 2e-2}


def dtype_on(platform):
    return jnp.bfloat16 if platform == "gpu" else jnp.float32


def normal(*shape, seed=0, dtype=jnp.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def qkv(*batch, rows=16, keys=None, heads=4, kv_heads=2, size=8, dtype=jnp.float32):
    shapes = [(rows, heads), (keys or rows, kv_heads), (keys or rows, kv_heads)]
    return [normal(*batch, *each, size, seed=i, dtype=dtype) for i, each in enumerate(shapes)]


def with_gradients(function):
    """A function that gives the result, and the gradients of all arguments for a fixed dout."""

    def both(*arguments):
        out, backward = jax.vjp(function, *arguments)
        return out, backward(jnp.cos(3 * jax.lax.stop_gradient(out) + 1))

    return both


def in_float32(function):
    """For a reference: it widens the arguments, and multiplies at full precision."""

    def widened(*arguments, **keywords):
        with jax.default_matmul_precision("highest"):
            return function(*jax.tree.map(jnp.float32, arguments), **keywords)

    return widened


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    leaves = jax.tree.leaves(actual)
    tolerance = max(TOLERANCES[leaf.dtype.name] for leaf in leaves)
    for pair in zip(leaves, jax.tree.leaves(expected), strict=True):
        ours, theirs = (np.asarray(each, np.float32) for each in pair)
        assert ours.shape == theirs.shape and np.isfinite(theirs).all()
        bound = tolerance * max(np.abs(theirs).max(initial=0), 1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound)


def assert_same_function(ours, theirs, *arguments):
    """In results and gradients."""
    assert_close(*(jax.jit(with_gradients(each))(*arguments) for each in (ours, theirs)))
