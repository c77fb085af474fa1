"""Each backend under JAX against the float64 reference, on the problems that torch's tests draw."""

import os
import zlib
from dataclasses import replace
from random import Random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

import te_attn
from harness import Case, make_data
from harness.draw import HEAD_SIZES, SCALE, SEED, draw_case
from harness.error_rule import Rule
from harness.reference import default_slopes
from te_attn.jax import DotProductAttention, SequenceDescriptor, dot_product_attention

HALF = ["bf16", "fp16"]
SIZES = [*HEAD_SIZES["d64"] * 8, *HEAD_SIZES["dmixed"], *HEAD_SIZES["dodd"]]
GAP = 3  # rows of garbage before each packed sequence


def for_function(case):
    """The nearest problem that `dot_product_attention` can state."""
    return case.but(
        mask_type=case.mask_type.removesuffix("_bottom_right"),
        bottom_right=False,
        bias_type=case.bias_type.replace("pre_", "post_"),
        format="bshd",
        max_logit=False,
    )


def run_function(case, data, arrays):
    slopes = data.slopes if data.slopes is not None else default_slopes(case.heads)
    return dot_product_attention(
        *(arrays[name] for name in "qkv"),
        arrays.get("bias"),
        None if data.hidden is None else ~data.hidden.numpy(),
        scale=case.scale,
        is_causal="causal" in case.mask_type,
        query_seq_lengths=np.array(case.lengths_q) if case.is_padded else None,
        key_value_seq_lengths=np.array(case.lengths_kv) if case.is_padded else None,
        local_window_size=case.window,
        dropout_rate=case.dropout,
        dropout_rng=jax.random.key(case.seed),
        softcap=case.softcap or None,
        sinks=np.zeros(case.heads) if case.softmax_type == "off-by-one" else arrays.get("sink"),
        alibi_slopes=slopes.numpy() if case.bias_type == "alibi" else None,
    ), {}


def for_module(case):
    is_packed = case.format == "thd"
    keeps_bias = case.has_bias_tensor and not is_packed
    mask_type = case.mask_type.replace("arbitrary", "padding" if case.is_padded else "no_mask")
    return case.but(
        mask_type=mask_type,
        bottom_right=False,
        bias_type=case.bias_type if keeps_bias else "no_bias",
        softcap=0.0,
        format="thd" if is_packed else "bshd",
    )


def run_module(case, data, arrays):
    module = DotProductAttention(
        case.head_qk,
        case.heads,
        case.kv_heads,
        attention_dropout=case.dropout,
        attn_mask_type=case.mask_type,
        attn_bias_type=case.bias_type,
        qkv_layout="_".join([case.format] * 3),
        scale_factor=case.scale,
        window_size=case.window and tuple(-1 if n is None else n for n in case.window),
        softmax_type=case.softmax_type.replace("-", "_"),
        return_max_logit=case.max_logit,
    )
    matrices, lengths = [arrays[name] for name in "qkv"], (case.lengths_q, case.lengths_kv)
    described = SequenceDescriptor.from_seqlens(tuple(np.array(each, int) for each in lengths))
    if case.format == "thd":  # one row holds all the sequences, and has a slot to spare
        gap = ((0, 0), (GAP, 0), (0, 0), (0, 0))
        matrices = [jnp.pad(x, gap, constant_values=jnp.nan) for x in matrices]
        starts = [[*(GAP + x.shape[1] * np.arange(case.batch)), -1, -1] for x in matrices[:2]]
        described = SequenceDescriptor.from_seqlens_and_offsets(
            tuple(np.array([[*each, -1]]) for each in lengths), tuple(np.array([x]) for x in starts)
        )
        matrices = [jax.lax.collapse(x, 0, 2)[None] for x in matrices]
    sink = {"softmax_offset": arrays["sink"].reshape(1, -1, 1, 1)} if "sink" in arrays else {}
    variables = {"params": {"_FusedDotProductAttention_0": sink}}
    rngs = {"dropout": jax.random.key(case.seed)}
    found = module.apply(variables, *matrices, described, arrays.get("bias"), rngs=rngs)
    out, extras = (found[0], {"max_logit": found[1]}) if case.max_logit else (found, {})
    if case.format == "thd":
        out = out.reshape(case.batch, GAP + case.seq_q, *out.shape[2:])[:, GAP:]
    return out, extras


FRONT_ENDS = {"function": (for_function, run_function), "module": (for_module, run_module)}


def to_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return tensor.double().numpy().astype(jnp.dtype(name))


def with_garbage(tensor, is_real):
    return to_numpy(tensor.masked_fill(~is_real[:, :, None, None], torch.nan))


def solve(case, data, run):
    """The results, named as the reference's."""
    arrays = {"q": with_garbage(data.q, data.real_q)}
    arrays |= {name: with_garbage(getattr(data, name), data.real_kv) for name in "kv"}
    arrays |= {n: to_numpy(x) for n in ("bias", "sink") if (x := getattr(data, n)) is not None}
    fixed = {} if case.bias_grad or "bias" not in arrays else {"bias": arrays.pop("bias")}

    @jax.jit
    def both_passes(arrays, fixed, dout):
        if not case.train:
            out, extras = run(case, data, arrays | fixed)
            return {"out": out, **extras}
        out, backward, extras = jax.vjp(lambda x: run(case, data, x | fixed), arrays, has_aux=True)
        return {"out": out, **extras} | {f"d{n}": x for n, x in backward(dout)[0].items()}

    results = both_passes(arrays, fixed, with_garbage(data.dout, data.real_q))
    return {name: torch.tensor(np.asarray(x, np.float64)) for name, x in results.items()}


def dropout_pattern(case, run):
    """With equal scores and one value for each key, the output shows what is kept."""
    sizes = (case.batch, case.heads, 1, 8, max(case.seq_kv, 1))
    bare = Case(case.seq_q, case.seq_kv, *sizes, "fp32", train=False)
    bare = bare.but(dropout=case.dropout, seed=case.seed)
    data = make_data(bare, "cpu")
    data = replace(data, q=0 * data.q, v=0 * data.v + torch.eye(*data.v.shape[1::2])[:, None])
    with te_attn.use_backend("flash"), jax.default_device(jax.devices("cpu")[0]):
        return solve(bare, data, run)["out"].transpose(1, 2)[..., : case.seq_kv] != 0


def check(case, backend, front_end="function"):
    restrict, run = FRONT_ENDS[front_end]
    case = restrict(case.but(padding="cu_seqlens", lse=False))
    if case.dtype == "fp64" and case.softmax_type == "learnable" and front_end == "module":
        case = case.but(softmax_type="off-by-one")  # the parameter is float32
    data = make_data(case, "cpu")
    variables = {
        "NVTE_ALLOW_NONDETERMINISTIC_ALGO": str(1 - case.deterministic),
        "TE_ATTN_FLASH_BACKWARD": case.backward,
    }
    with jax.enable_x64(case.dtype == "fp64"), mock.patch.dict(os.environ, variables):
        with te_attn.use_backend(backend):
            results = solve(case, data, run)
        keep = dropout_pattern(case, run) if case.dropout else None
    complaint = Rule(case, data, keep).violations(results)
    assert not complaint, f"{case}: {complaint}"


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize(
    ("backend", "dtypes", "count", "longest"),
    [
        pytest.param("flash", ["fp32", *HALF], 12, 200, id="flash_cpu"),
        pytest.param("unfused", ["fp64", "fp32", *HALF], 6, 70, id="unfused_cpu"),
        pytest.param("flash", ["fp32", *HALF], 4, 620, id="flash_gpu", marks=pytest.mark.gpu),
        pytest.param("unfused", ["fp32", *HALF], 2, 200, id="unfused_gpu", marks=pytest.mark.gpu),
    ],
)
def test_drawn(request, backend, dtypes, count, longest, front_end):
    salt = f"{SEED} {request.node.name}"
    randoms = st.integers(0, 2**62).map(lambda number: Random(f"{salt} {number}"))

    @seed(zlib.crc32(salt.encode()))
    @settings(max_examples=max(round(count * SCALE), 2), phases=[Phase.generate])
    @given(randoms.map(lambda rng: draw_case(rng, SIZES, dtypes, rng.random() < 0.8, longest)))
    def holds(case):
        check(case, backend, front_end)

    holds()


@pytest.mark.gpu
def test_fused():
    """It takes few of the drawn problems, so these are drawn among those without a guard."""

    @settings(max_examples=max(round(3 * SCALE), 2), phases=[Phase.generate])
    @given(
        st.builds(
            lambda rows, size, **rest: Case(rows, rows, head_qk=size, head_v=size, **rest),
            st.sampled_from([128, 200, 333, 512]),
            st.sampled_from([64, 72, 128]),
            kv_heads=st.sampled_from([1, 2, 4]),
            dtype=st.sampled_from(HALF),
            mask_type=st.sampled_from(["causal", "no_mask"]),
            window=st.sampled_from([None, (50, 0)]),
            softcap=st.sampled_from([0.0, 5.0]),
            bias_type=st.sampled_from(["no_bias", "alibi"]),
        )
    )
    def holds(case):
        check(case, "fused")

    holds()
