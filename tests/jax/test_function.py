"""`dot_product_attention` beside `jax.nn`'s: its contract, what it adds, and its errors."""

import inspect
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
    normal,
    qkv,
    with_gradients,
)

from te_attn.jax import dot_product_attention

IDS = np.array([[7] * 5 + [0] * 2 + [3] * 9, [1] * 16])


def test_the_signature_starts_as_that_of_jax_nn():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "keywords",
    [
        {"local_window_size": 3, "mask": np.eye(16, 20, dtype=bool) | (normal(16, 20) > 0)},
        {"local_window_size": (8, 0), "scale": 0.7},
        {"is_causal": True, "key_value_seq_lengths": np.array([20, 4], np.int32)},
        {"query_seq_lengths": np.array([16, 0], np.int32), "bias": normal(4, 1, 20)},
    ],
    ids=" ".join,
)
def test_it_computes_what_jax_nn_does(keywords):
    functions = (dot_product_attention, jax.nn.dot_product_attention)
    assert_same_function(*(partial(each, **keywords) for each in functions), *qkv(2, keys=20))


def test_the_residual_without_a_batch_axis_has_no_gradient():
    def total(function, *arrays):
        out, residual = function(*arrays, is_causal=True, return_residual=True)
        return out + residual[..., None]

    functions = (dot_product_attention, jax.nn.dot_product_attention)
    assert_same_function(*(partial(total, each) for each in functions), *qkv())


def test_a_traced_scale_has_a_gradient():
    def scaled(function, scale):
        return function(*qkv(2), scale=scale)

    functions = (dot_product_attention, jax.nn.dot_product_attention)
    assert_same_function(*(partial(scaled, each) for each in functions), np.float32(0.3))


def test_a_row_that_sees_nothing_is_zero():
    mask = np.arange(16)[:, None] != 3
    out, residual = dot_product_attention(*qkv(2), mask=mask, return_residual=True)
    assert not np.asarray(out)[:, 3].any() and (np.asarray(residual)[:, 3] == -np.inf).all()


@pytest.mark.parametrize(("batch", "rows", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_sizes_of_zero(batch, rows, keys):
    q, k = normal(batch, rows, 2, 8), normal(batch, keys, 2, 8)
    out, gradients = jax.jit(with_gradients(dot_product_attention))(q, k, k)
    assert_close((out, gradients), (0 * q, (0 * q, 0 * k, 0 * k)))


@ON_BOTH
@pytest.mark.parametrize("max_segments", [None, 4])
def test_segments(platform, max_segments):
    lengths = np.array([12, 16], np.int32)
    common = {"local_window_size": (4, 2), "query_seq_lengths": lengths}
    mask = (IDS[:, :, None] == IDS[:, None])[:, None]
    assert_same_function(
        partial(dot_product_attention, segment_ids=IDS, max_segments=max_segments, **common),
        partial(jax.nn.dot_product_attention, mask=mask, **common),
        *qkv(2, size=64, dtype=dtype_on(platform)),
    )


@pytest.mark.parametrize("ids", [[1, 2, 3, 3], [1, 2, 2, 1]], ids=["too many", "split"])
def test_a_broken_promise_of_segments_gives_nan(ids):
    most = 2 if ids[-1] == 3 else 3
    ids = np.array([ids, [5, 5, 6, 6]])
    out = np.asarray(dot_product_attention(*qkv(2, rows=4), segment_ids=ids, max_segments=most))
    assert np.isnan(out[0]).all() and np.isfinite(out[1]).all()


def test_memory_is_linear_with_promised_segments():
    def scratch_bytes(rows):
        q, ids = jax.ShapeDtypeStruct((1, rows, 1, 8), "float32"), np.zeros((1, rows), int)
        attend = partial(dot_product_attention, segment_ids=ids, max_segments=8, is_causal=True)
        compiled = jax.jit(with_gradients(attend)).lower(q, q, q).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(8192) < 8192**2 / 16


def test_dropout_differs_between_keys_sequences_and_heads():
    q, v = np.zeros((2, 64, 2, 8), "f"), np.zeros((2, 64, 2, 64), "f") + np.eye(64)[:, None]

    @jax.jit
    def kept(rng):
        return dot_product_attention(q, q, v, dropout_rate=0.25, dropout_rng=rng) != 0

    patterns = np.stack([kept(jax.random.key(0)), kept(jax.random.PRNGKey(1))])
    patterns = patterns.swapaxes(2, 3).reshape(8, -1)
    assert abs(patterns.mean() - 0.75) < 0.01
    assert np.abs(np.corrcoef(patterns) - np.eye(8)).max() < 0.07


@ON_BOTH
@pytest.mark.parametrize("backend", ["flash", "unfused"])
def test_precise_gradients_are_closer_when_keys_share_a_large_part(platform, backend):
    q, k, v = qkv(1, rows=256, size=64)
    arrays = [x.astype(jnp.bfloat16) for x in (q, k + 16 * normal(1, 1, 2, 64), v + 4)]
    dout = normal(*q.shape, seed=9, dtype=jnp.bfloat16)

    def dq(dtype, **keywords):
        attend = partial(dot_product_attention, is_causal=True, **keywords)
        gradient = jax.jit(lambda *x: jax.vjp(attend, *x)[1](dout.astype(dtype))[0])
        return np.asarray(gradient(*(x.astype(dtype) for x in arrays)), np.float32)

    exact = dq(np.float32, implementation="unfused")
    rounded = partial(dq, jnp.bfloat16, implementation=backend)
    usual, precise = (np.linalg.norm(rounded(precise=p) - exact) for p in (False, True))
    assert precise < usual / 10


Q, K, V = qkv(2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": Q[0, 0]}, ValueError, r"query has shape \(4, 8\)"),
        ({"query": None}, TypeError, "query is of type NoneType"),
        ({"query": Q.astype(int)}, TypeError, "query has dtype int32"),
        ({"query": Q[:, :, :3]}, ValueError, "query has 3 heads; expected a multiple of key's 2"),
        ({"key": K[:1]}, ValueError, r"key has shape \(1, 16, 2, 8\); expected \(2, 16, 2, 8\)"),
        ({"key": K[:, :, :0]}, ValueError, "some heads"),
        ({"value": V[:, :9]}, ValueError, "value has shape"),
        ({"value": V.astype("float16")}, TypeError, "float32, float32 and float16"),
        ({"mask": np.ones((16, 16), "f")}, TypeError, "mask has dtype float32; .* is bool"),
        ({"mask": np.ones((2, 16, 16), bool)}, ValueError, r"broadcasts to \(2, 4, 16, 16\)"),
        ({"bias": np.ones((1,) * 5)}, ValueError, "bias has shape"),
        ({"bias": np.ones(1), "alibi_slopes": np.ones(4)}, ValueError, "both given"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"is_causal": "yes"}, TypeError, "is_causal is 'yes'"),
        ({"query_seq_lengths": np.ones(3, int)}, ValueError, "query_seq_lengths has shape"),
        ({"key_value_seq_lengths": np.ones(2)}, TypeError, "key_value_seq_lengths has dtype"),
        ({"local_window_size": (-1, 0)}, ValueError, "local_window_size is -1"),
        ({"local_window_size": (1, 2, 3)}, TypeError, "expected a pair"),
        ({"implementation": "triton"}, ValueError, "implementation is 'triton'"),
        ({"segment_ids": IDS[:, :3]}, ValueError, "segment_ids has shape"),
        ({"segment_ids": (IDS, IDS), "max_segments": 3}, ValueError, "no max_segments"),
        ({"max_segments": 3}, ValueError, "segment_ids is None"),
        ({"dropout_rate": 0.1}, ValueError, "dropout_rng is None"),
        ({"dropout_rate": 1.0}, ValueError, "dropout_rate is 1.0"),
        ({"dropout_rate": 0.1, "dropout_rng": 0}, TypeError, "dropout_rng is 0"),
        ({"softcap": -1.0}, ValueError, "softcap is -1.0"),
        ({"sinks": np.ones(2)}, ValueError, r"sinks has shape \(2,\); expected \(4,\)"),
        ({"context_parallel_axis": "cp"}, ValueError, "expected a mesh"),
        ({"context_parallel_load_balanced": True}, ValueError, "needs a context_parallel_axis"),
    ],
)
def test_bad_arguments_raise_while_tracing(changes, error, message):
    arguments = {"query": Q, "key": K, "value": V} | changes
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: dot_product_attention(**arguments))


def test_what_must_be_static_or_constant_says_so():
    with pytest.raises(TypeError, match="softcap is traced, and must be static"):
        jax.jit(lambda cap: dot_product_attention(Q, K, V, softcap=cap))(30.0)
    with pytest.raises(ValueError, match="slopes have no gradient"):
        jax.grad(lambda x: dot_product_attention(Q, K, V, alibi_slopes=x).sum())(np.ones(4))
