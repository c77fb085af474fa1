"""Flax's layers with `flax_attention_fn`, Transformer Engine's module, and the example."""

import re
import runpy
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax_tools import ON_BOTH, assert_close, assert_same_function, dtype_on, normal, qkv

import te_attn
from te_attn.jax import DotProductAttention, SequenceDescriptor, flax_attention_fn

DOCS = Path(__file__).parents[2] / "docs"
RNG = np.array([0, 3], np.uint32)


@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_linen(batch):
    x = normal(*batch, 10, 16)
    mask = np.tril(np.ones((*batch, 1, 10, 10), "f"))
    theirs = linen.MultiHeadAttention(2)
    variables = jax.jit(theirs.init)(RNG, x)
    layers = (theirs.clone(attention_fn=flax_attention_fn), theirs)
    assert_same_function(*(partial(each.apply, mask=mask) for each in layers), variables, x)


def test_linen_sows_the_weights():
    x, theirs = normal(2, 10, 16), linen.MultiHeadAttention(2)
    variables = jax.jit(theirs.init)(RNG, x)
    layers = (theirs.clone(attention_fn=flax_attention_fn), theirs)
    sowing = [partial(each.apply, sow_weights=True, mutable="intermediates") for each in layers]
    assert_close(*(jax.jit(each)(variables, x) for each in sowing))


def test_nnx_with_a_cache_and_with_the_weights():
    def outputs(**keywords):
        layer = nnx.MultiHeadAttention(2, 16, rngs=nnx.Rngs(0), **keywords)
        x = normal(2, 3, 16)
        whole = layer(x, decode=False, sow_weights=True)
        layer.init_cache(x.shape)
        steps = [layer(x[:, i : i + 1], decode=True) for i in range(3)]
        return whole, steps, jax.tree.leaves(nnx.state(layer, nnx.Intermediate))

    assert_close(jax.jit(partial(outputs, attention_fn=flax_attention_fn))(), jax.jit(outputs)())


@ON_BOTH
@pytest.mark.parametrize("is_shared", [True, False])
def test_broadcast_dropout(platform, is_shared):
    q = np.zeros((2, 2, 64, 2, 64), dtype_on(platform))
    v = (q + np.eye(64)[:, None]).astype(q.dtype)

    def kept(backend):
        keywords = {"broadcast_dropout": is_shared, "dropout_rng": RNG, "dropout_rate": 0.5}
        with te_attn.use_backend(backend):
            out = jax.jit(partial(flax_attention_fn, **keywords))(q, q, v)
        return (np.asarray(out) != 0).swapaxes(2, 3).reshape(8, -1)

    patterns = kept("flash")
    assert len(np.unique(patterns, axis=0)) == (1 if is_shared else 8)
    assert abs(patterns.mean() - 0.5) < 0.03 and (patterns == kept("unfused")).all()


def test_a_custom_einsum_is_not_ignored():
    with pytest.raises(ValueError, match="no custom einsum"):
        flax_attention_fn(*qkv(2), qk_attn_weights_einsum=jnp.einsum)


def attend(*arguments, **fields):
    return DotProductAttention(8, 4, 2, **fields).apply({}, *arguments)


def test_the_module_unpacks_and_transposes():
    def ours(q, kv):
        fields = {"qkv_layout": "bshd_bs2hd", "transpose_batch_sequence": True}
        return attend(q.swapaxes(0, 1), kv.swapaxes(0, 1), None, **fields).swapaxes(0, 1)

    def theirs(q, kv):
        return jax.nn.dot_product_attention(q, kv[:, :, 0], kv[:, :, 1], is_causal=True)

    assert_same_function(ours, theirs, qkv(2)[0], normal(2, 16, 2, 2, 8))


IDS = np.array([[0, 1, 1, 1, 0, 2, 2, 0], [1, 1, 2, 2, 2, 3, 3, 3]])
SAME_SEGMENT = ((IDS[:, :, None] == IDS[:, None]) & (IDS[:, None] != 0))[:, None]


@pytest.mark.parametrize(
    ("layout", "described"),
    [
        ("thd_thd_thd", SequenceDescriptor.from_segment_ids_and_pos(IDS, IDS)),
        (
            "thd_thd_thd",
            SequenceDescriptor.from_seqlens_and_offsets(
                np.array([[3, 2, -1], [2, 3, 3]]), np.array([[1, 5, -1, -1], [0, 2, 5, -1]])
            ),
        ),
        ("bshd_bshd_bshd", ~SAME_SEGMENT),
    ],
    ids=["ids", "offsets", "mask"],
)
def test_the_module_reads_each_description_of_sequences(layout, described):
    fields = {"attn_mask_type": "padding_causal", "qkv_layout": layout, "max_segments_per_seq": 3}

    def theirs(*arrays):
        out = jax.nn.dot_product_attention(*arrays, mask=SAME_SEGMENT, is_causal=True)
        return out * (IDS != 0)[..., None, None]

    assert_same_function(lambda *x: attend(*x, described, **fields), theirs, *qkv(2, rows=8))


def test_sequences_that_overlap_or_do_not_pair_give_nan():
    def are_finite(described):
        fields = {"attn_mask_type": "padding", "qkv_layout": "thd_thd_thd"}
        run = jax.jit(partial(attend, max_segments_per_seq=2, **fields))
        return np.isfinite(run(*qkv(3, rows=4), described)).all((1, 2, 3)).tolist()

    lengths, starts = np.full((3, 2), 2), np.array([[0, 2, -1], [0, 1, -1], [2, 0, -1]])
    by_offsets = SequenceDescriptor.from_seqlens_and_offsets(lengths, starts)
    ids = np.array([[1, 1, 2, 2]] * 3), np.array([[1, 1, 0, 0], [2, 2, 1, 1], [2, 2, 0, 0]])
    by_ids = SequenceDescriptor.from_segment_ids_and_pos(ids)
    assert are_finite(by_offsets) == are_finite(by_ids) == [True, False, False]


def test_a_mask_sets_the_corner_as_lengths_do():
    lengths = np.array([3, 5]), np.array([8, 6])
    real = [np.arange(rows) < each[:, None] for rows, each in zip((5, 8), lengths, strict=True)]
    mask = ~(real[0][:, None, :, None] & real[1][:, None, None])
    run = jax.jit(partial(attend, attn_mask_type="padding_causal_bottom_right"))
    arrays = qkv(2, rows=5, keys=8)
    assert_close(run(*arrays, mask), run(*arrays, SequenceDescriptor.from_seqlens(lengths)))


def test_the_sink_is_where_transformer_engine_stores_it():
    module = DotProductAttention(8, 4, 2, softmax_type="learnable")
    variables = jax.eval_shape(module.init, RNG, *qkv(2))
    sink = variables["params"]["_FusedDotProductAttention_0"]["softmax_offset"]
    assert sink.value.shape == (1, 4, 1, 1) and sink.names == (None, "nvte_head", None, None)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"attn_mask_type": "lower"}, "attn_mask_type is 'lower'"),
        ({"attn_mask_type": "padding"}, "expected a SequenceDescriptor"),
        ({"qkv_layout": "thd_thd_thd"}, "needs a padding one"),
        ({"qkv_layout": "bs3hd"}, r"has \[b, s, 3, h, d\]"),
        ({"attn_bias_type": "pre_scale_bias"}, "bias is None"),
        ({"dtype": jnp.float16}, "expected the inputs'"),
        ({"score_mod": print}, "score_mod"),
    ],
)
def test_the_module_names_a_bad_field(fields, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(partial(attend, **fields), *qkv(2))


@ON_BOTH
def test_the_example_trains_as_with_flaxs_own_attention(platform, backends):
    example = runpy.run_path(str(DOCS / "examples/flax_gpt.py"))
    ours, theirs = (
        example["train"](attention_fn, dtype_on(platform), steps=12)
        for attention_fn in (flax_attention_fn, linen.dot_product_attention)
    )
    assert set(backends) == {"flash"} and ours[-1] < 0.8 * ours[0]
    np.testing.assert_allclose(ours, theirs, rtol=1e-4 if platform == "cpu" else 1e-2)


def test_the_manuals_examples_run():
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "jax.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), names := {})
    assert np.isfinite(np.asarray(names["out"], "f")).all()
