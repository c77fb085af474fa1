"""JAX's transformations give what they give on `jax.nn.dot_product_attention`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_tools import (
    ON_BOTH,
    assert_close,
    assert_same_function,
    dtype_on,
    in_float32,
    normal,
    qkv,
    with_gradients,
)

from te_attn.jax import dot_product_attention

OURS = partial(dot_product_attention, is_causal=True)
THEIRS = partial(jax.nn.dot_product_attention, is_causal=True)


def assert_transforms_alike(transform, *arguments):
    assert_close(*(jax.jit(transform(each))(*arguments) for each in (OURS, THEIRS)))


def test_without_jit():
    assert_close(with_gradients(OURS)(*qkv(2)), jax.jit(with_gradients(THEIRS))(*qkv(2)))


@pytest.mark.parametrize(
    ("platform", "order", "axes"),
    [
        ("cpu", "grad of vmap", (0, 0, 0, None)),
        ("cpu", "grad of vmap", (1, None, None, 0)),
        ("cpu", "vmap of grad", (0, 0, 0, None)),
        pytest.param("gpu", "vmap of grad", (1, None, None, 0), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_vmap(platform, order, axes):
    dtype = dtype_on(platform)
    arrays = [*qkv(3, 2, size=64, dtype=dtype), normal(3, 4, 16, 16, dtype=dtype)]
    pairs = zip(arrays, axes, strict=True)
    arrays = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in pairs]
    if order == "grad of vmap":
        assert_transforms_alike(lambda f: with_gradients(jax.vmap(f, axes)), *arrays)
    else:
        assert_transforms_alike(lambda f: jax.vmap(with_gradients(f), axes), *arrays)


def test_vmap_over_examples_is_one_launch():
    text = jax.jit(jax.vmap(OURS, (0, 0, 0, None))).lower(*qkv(5), normal(16, 16)).as_text()
    assert "batch=5" in text and "while" not in text


def test_vmap_over_keys_and_sinks_is_a_loop_over_them():
    def attend(q, sinks, rng):
        return OURS(q, *qkv(2)[1:], sinks=sinks, dropout_rate=0.3, dropout_rng=rng)

    rngs = jax.random.split(jax.random.key(0), 2)
    assert_same_function(
        lambda q, sinks: jax.vmap(attend, (None, 0, 0))(q, sinks, rngs),
        lambda q, sinks: jnp.stack([attend(q, sinks[i], rngs[i]) for i in range(2)]),
        qkv(2)[0],
        normal(2, 4),
    )


@ON_BOTH
def test_scan_of_remat(platform):
    def layers(attend):
        layer = jax.checkpoint(lambda x, kv: (x + attend(x, *kv), None))
        return with_gradients(lambda q, k, v: jax.lax.scan(layer, q[0], (k, v))[0] / 8)

    assert_transforms_alike(layers, *qkv(3, 2, size=64, dtype=dtype_on(platform)))


def test_a_remat_policy_can_save_the_forward():
    def count_forwards(policy):
        traced = jax.make_jaxpr(with_gradients(jax.checkpoint(OURS, policy=policy)))(*qkv(2))
        return str(traced).count("te_attn_forward")

    assert count_forwards(None) == 2
    assert count_forwards(jax.checkpoint_policies.save_only_these_names("context")) == 1


def test_forward_mode():
    arrays = (*qkv(2, rows=6), normal(6, 6))
    assert_transforms_alike(lambda f: lambda *x: jax.jvp(f, x, x), *arrays)
    assert_transforms_alike(lambda f: jax.jacfwd(f, argnums=3), *arrays)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_hessians(outer):
    def hessian(attend):
        return outer(jax.grad(lambda x: jnp.sin(attend(x, x, x)).sum()))

    assert_transforms_alike(hessian, normal(1, 5, 2, 4))


def test_forward_mode_drops_what_the_kernels_dropped():
    ids = np.array([[0] * 5 + [1] * 15, [0] * 11 + [1] * 9])
    keywords = {"segment_ids": ids, "max_segments": 3, "dropout_rng": jax.random.key(1)}
    q, k, v = qkv(2, rows=20)
    out, tangent = jax.jit(
        lambda v: jax.jvp(partial(OURS, q, k, dropout_rate=0.4, **keywords), (v,), (v,))
    )(v)
    assert_close(tangent, out)  # it is linear in v


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flash", "fused"])
def test_command_buffers_replay_on_new_values(backend):
    def layers(attend, q, k, v):
        for _ in range(3):
            q = (q + attend(q, k, v)) / 2
        return q

    options = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    }
    ours = with_gradients(partial(layers, partial(OURS, implementation=backend)))
    ours = jax.jit(ours, compiler_options=options)
    theirs = jax.jit(in_float32(with_gradients(partial(layers, THEIRS))))
    for step in range(4):
        arrays = [np.roll(x, step, 1) for x in qkv(2, rows=256, size=64, dtype=jnp.bfloat16)]
        assert_close(ours(*arrays), theirs(*arrays))
