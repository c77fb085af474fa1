"""What is particular to the fused backend: its rules, and its plans.

Its results are checked with the other backends'.
"""

import dataclasses
import gc
import random

import pytest
import torch

import te_attn
from harness import Case, failure, make_data, packed
from harness.targets import FUSED
from harness.verdict import report
from te_attn._core.capabilities import PlanError
from te_attn._core.device import made_up_device
from te_attn._core.problem import Problem
from te_attn._core.rules.fused_geometry import geometry_of
from te_attn._core.selection import ranking
from te_attn._torch.backends.fused import backend, plans
from te_attn._torch.backends.fused.backend import FusedBackend

SIZES = {"batch": 2, "heads": 8, "kv_heads": 8, "head_qk": 64, "head_v": 64}
TRAINING = Problem(dtype="bfloat16", seq_q=256, seq_kv=256, needs_grad=True, **SIZES)
PACKED = {"q_format": "thd", "kv_format": "thd", "padding": "cu_seqlens"}
BIAS = {"bias_type": "post_scale_bias", "bias_dtype": "bfloat16", "needs_bias_grad": True}
LONG = {"seq_q": 65536, "seq_kv": 65536}
WIDE = {"head_qk": 256, "head_v": 256}
DECODING = {"seq_q": 1, "needs_grad": False}
FEW_LONG = {"batch": 200, "seq_q": 16384, "seq_kv": 16384, "tokens_q": 65536, "tokens_kv": 65536}
HEADS_OF_72 = {"heads": 16, "kv_heads": 16, "head_qk": 72, "head_v": 72, **PACKED, **FEW_LONG}


def problem(**changes):
    return dataclasses.replace(TRAINING, **changes)


def refusals(arch, changes, **device_changes):
    device = dataclasses.replace(made_up_device(arch), **device_changes)
    return FusedBackend().refusals(problem(**changes), device)


@pytest.mark.parametrize("arch", ["sm80", "sm86", "sm87", "sm89", "sm90", "sm100", "sm121"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"padding": "cu_seqlens", "window": (-1, 0)},
        {"padding": "mask", "window": (-1, 0), **LONG},
        {"kv_heads": 2, "window": (63, 0)},
        {"bias_type": "alibi", "window": (-1, 0)},
        {"dropout": 0.125},
        {"needs_grad": False, **WIDE},
        BIAS,
    ],
)
def test_common_problems_are_accepted_from_sm80_up(arch, changes):
    assert refusals(arch, changes) == []


@pytest.mark.parametrize(
    "changes",
    [PACKED, WIDE, {"head_qk": 192}, {"deterministic": True}, {"dropout": 0.1}, {"seq_kv": 1}],
)
def test_hopper_accepts_more(changes):
    assert refusals("sm90", changes) == []


@pytest.mark.parametrize(
    ("arch", "changes", "reason"),
    [
        ("cpu", {}, "needs a CUDA device"),
        ("sm70", {}, "sm80 or later"),
        ("sm75", PACKED, "sm80 or later"),
        ("sm86", WIDE, "trains with head sizes up to 128"),
        ("sm100", WIDE, "trains with head sizes up to 128"),
        ("sm121", {"head_qk": 192, "head_v": 128}, "trains with head sizes up to 128"),
        ("sm89", PACKED, "thd"),
        ("sm120", {"deterministic": True}, "no deterministic backward"),
        ("sm100", {"dropout": 0.125, **BIAS}, "both dropout and a bias"),
        ("sm90", {"dtype": "float32"}, "not float32"),
        ("sm90", {"head_v": 60}, "multiples of 8"),
        ("sm90", {"scale": -1.0}, "positive softmax_scale"),
        ("sm90", {"batch": 70000}, "at most 65535"),
        ("sm90", {"heads": 65536}, "at most 65535 heads"),
        ("sm90", {"scale": 1e-50}, "softmax_scale from 1e-30 to 1e+30"),
        ("sm90", {"softcap": 1e38}, "softcap from 1e-30 to 1e+30"),
        ("sm90", {"returns_lse": True}, "log-sum-exp"),
        ("sm90", {"has_offsets": True, "window": (-1, 0)}, "shard"),
        ("sm90", {"kv_format": "paged"}, "paged"),
        ("sm90", {"seq_q": 1, "seq_kv": 1}, "one query and one key"),
        ("sm90", {"has_sink": True, "returns_max_logit": True}, "sink in the max logit"),
        ("sm90", {"has_sink": True, "padding": "mask"}, "sink together with a bias or mask"),
        ("sm90", {"bias_type": "alibi", "slopes_per_sequence": True}, "differ between sequences"),
        ("sm90", {"bias_type": "alibi", "bottom_right": True, "seq_q": 9}, "from the top left"),
        ("sm90", {"softcap": 5.0, **BIAS}, "wrong under softcap"),
        ("sm90", {"deterministic": True, **LONG}, "128 GiB"),
        ("sm100", {"deterministic": True, **LONG}, "128 GiB"),
        ("sm90", HEADS_OF_72, "18 GiB for padded gradients"),
        ("sm100", HEADS_OF_72 | {"kv_heads": 4}, "54 GiB for padded gradients"),
        ("sm90", {"head_qk": 256, "head_v": 128}, "known bug with head sizes 256 and 128"),
        ("sm89", {"padding": "cu_seqlens", **DECODING}, "key-value cache"),
        ("sm120", {"padding": "cu_seqlens", "bottom_right": True, "seq_q": 9}, "key-value cache"),
        ("sm100", {"dropout": 0.1}, "multiple of 1/16"),
        ("sm80", {"seq_kv": 1}, "one key"),
        ("sm86", {"seq_q": 1, "dropout": 0.5}, "one query with dropout"),
        ("sm80", {"window": (-1, 0), **WIDE, **DECODING}, "one query with a top-left causal"),
    ],
)
def test_each_refusal_gives_its_one_reason(arch, changes, reason):
    (found,) = refusals(arch, changes)
    assert reason in found


@pytest.mark.parametrize(
    ("version", "changes", "reason"),
    [
        (0, {}, "no cuDNN"),
        (91001, {}, "needs cuDNN 9.10.2 or later, and torch has 9.10.1"),
        (91400, {"window": (8, 0), "seq_kv": 2048}, "9.14.0"),
        (91300, {"dropout": 0.5}, "known bug with dropout"),
    ],
)
def test_faulty_versions_of_cudnn_are_refused(version, changes, reason):
    (found,) = refusals("sm90", changes, cudnn_version=version)
    assert reason in found


@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm103", "sm110", "sm120"])
def test_one_query_is_refused_where_cudnn_corrupts_it(arch):
    faulty = [91900, 92000, 92400, 92500] if arch in ("sm100", "sm103", "sm110") else []
    versions = (91801, 91900, 92000, 92400, 92401, 92500, 92501, 92600)
    assert [each for each in versions if refusals(arch, DECODING, cudnn_version=each)] == faulty
    assert refusals(arch, DECODING | {"seq_q": 2}) == []


@pytest.mark.parametrize("changes", [{"head_qk": 80, "head_v": 80}, {"needs_grad": False}])
def test_packed_sequences_are_not_padded_otherwise(changes):
    assert refusals("sm90", HEADS_OF_72 | changes) == []


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("kv_format", ["bshd", "sbhd"])
def test_growing_keys_share_few_geometries(arch, kv_format):
    decoding = {"seq_q": 1, "needs_grad": False, "kv_format": kv_format}
    steps = [problem(seq_kv=length, **decoding) for length in range(1, 4097)]
    assert len({geometry_of(step, arch, False) for step in steps}) <= 12


def test_packed_batches_share_few_geometries():
    generator, found = random.Random(0), set()
    for _ in range(200):
        lengths = [generator.randint(16, 1024) for _ in range(generator.randint(8, 32))]
        sizes = {"batch": len(lengths), "seq_q": max(lengths), "seq_kv": max(lengths)}
        packed = problem(tokens_q=sum(lengths), tokens_kv=sum(lengths), **sizes, **PACKED)
        found.add(geometry_of(packed, 90, True))
    assert len(found) <= 12


BIASED = Case(200, 200, bias_type="post_scale_bias")
UNEVEN = {"lengths_q": (200, 77), "lengths_kv": (200, 77)}
ONE_QUERY = Case(1, 200, kv_heads=2, train=False, lse=True)
GUARDED = {
    "bias_of_one_row": BIASED.but(bias_axes="b11k", bias_grad=False),
    "left_padding": Case(200, 200, mask_type="padding_causal", padding="left", **UNEVEN),
    "packed_q_and_dense_dq": packed([130, 57, 200], packing="3hd"),
    "one_row_with_dropout": BIASED.but(bias_axes="1h1k", bias_grad=False, dropout=0.25),
    "one_row_capped": BIASED.but(bias_axes="b11k", bias_grad=False, bias_fp32=True, softcap=5.0),
    "float32_bias_gradient": BIASED.but(bias_fp32=True, bias_axes="1hqk"),
    "pre_scale_bias_gradient": BIASED.but(bias_type="pre_scale_bias", dropout=0.25),
    "bias_gradient_of_odd_length": BIASED.but(seq_q=113, seq_kv=203, kv_heads=2, dropout=0.25),
    "statistics_of_one_query": ONE_QUERY,
    "statistics_of_one_dense_query": ONE_QUERY.but(format="sbhd"),
    "padded_slices": Case(200, 200, mask_type="padding", memory="sliced", **UNEVEN),
}


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:te_attn is using")  # another backend's backward
@pytest.mark.parametrize("name", GUARDED)
def test_a_fault_of_cudnn_is_guarded(name):
    report([failure(GUARDED[name], FUSED)])


SINGLE_ROWS = {
    "one_key": Case(200, 1, kv_heads=2),
    "one_query_with_dropout": Case(1, 200, dropout=0.1),
    "one_wide_causal_query": ONE_QUERY.but(mask_type="causal", head_qk=256, head_v=256),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", SINGLE_ROWS)
def test_hopper_is_right_where_other_gpus_are_refused(name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    report([failure(SINGLE_ROWS[name], FUSED)])


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "low"), [("fp16", -65504), ("bf16", -1e4), ("bf16", -1e8)])
def test_rows_of_a_bias_that_are_low_throughout(dtype, low):
    case = BIASED.but(dtype=dtype, bias_axes="1hqk")
    data = make_data(case, "cuda")
    data.bias[:, :, :70] = data.bias[..., :90] = low
    report([failure(case, FUSED, data)])


def test_a_failed_plan_gives_only_its_first_cause():
    log = "No valid engine\nWarning: X; Reason: the cause at: a != b\nWarning: X; Reason: f()"
    assert plans._first_reason(log) == "the cause"


def order_when_fused_is_fastest(arch, changes):
    tuned = {"fused": 1.0, "flash": 2.0, "unfused": 3.0}
    return ranking.rank(problem(**LONG | changes), made_up_device(arch), list(tuned), tuned)


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
@pytest.mark.parametrize(
    ("changes", "expected", "cause"),
    [
        ({"dropout": 0.125}, "flash fused unfused", "dropout"),
        (HEADS_OF_72 | {"batch": 8}, "flash fused unfused", "memory"),
        ({"scale": 100.0}, "flash unfused fused", "huge scores"),
        ({"scale": 100.0, "softcap": 50.0}, "fused flash unfused", "tuned"),
        ({"scale": 1.0, **WIDE}, "fused flash unfused", "tuned"),
    ],
)
def test_speed_does_not_outweigh_a_weakness_of_cudnn(arch, changes, expected, cause):
    order, reason = order_when_fused_is_fastest(arch, changes)
    assert order == expected.split() and cause in reason


def attend(q, k, v, backend="fused", **named):
    named = {"qkv_format": "bshd", "attn_mask_type": "no_mask"} | named
    return te_attn.attention(q, k, v, backend=backend, **named)


def random_qkv(*shape):
    return torch.randn(3, *shape, 4, 64, device="cuda", dtype=torch.bfloat16).unbind()


def assert_matches_unfused(out, *qkv, **named):
    wanted = attend(*(x.float() for x in qkv), "unfused", **named)
    torch.testing.assert_close(out.float(), wanted, atol=2e-2, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("heads_first", [False, True])
def test_growing_keys_build_few_plans(heads_first):
    q, keys, values = random_qkv(2, 300)
    before = plans.build_plan.cache_info().misses
    for length in range(1, 301, 3):
        k, v = keys[:, :length].contiguous(), values[:, :length].contiguous()
        if heads_first:
            k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
        assert_matches_unfused(attend(q[:, :1], k, v), q[:, :1], k, v)
    assert plans.build_plan.cache_info().misses - before <= 6


@pytest.mark.gpu
def test_dropout_warns_once():
    backend._warn_of_dropout.cache_clear()
    with pytest.warns(UserWarning, match="drops the same keys") as warned:
        for _ in range(2):
            attend(*random_qkv(2, 256), attention_dropout=0.1)
    assert len(warned) == 1


@pytest.mark.gpu
def test_a_plain_forward_runs_nothing_but_cudnn():
    qkv = random_qkv(2, 256)
    attend(*qkv)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        attend(*qkv)
    on_gpu = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    kernels = [name for name in on_gpu if not name.startswith("Memset")]
    assert kernels
    assert all("cudnn" in name for name in kernels), kernels


@pytest.mark.gpu
def test_a_cuda_graph_outlives_the_plan_cache():
    qkv, graph = random_qkv(2, 256), torch.cuda.CUDAGraph()
    alibi = {"attn_mask_type": "causal", "core_attention_bias_type": "alibi"}
    attend(*qkv, **alibi)
    with torch.cuda.graph(graph):
        out = attend(*qkv, **alibi)
    plans.build_plan.cache_clear()
    gc.collect()
    qkv[0].normal_()
    graph.replay()
    assert_matches_unfused(out, *qkv, **alibi)


@pytest.mark.gpu
def test_a_plan_that_cudnn_refuses_raises_plan_error_and_is_not_cached():
    geometry = geometry_of(problem(head_qk=12, head_v=12, needs_grad=False), 90, False)
    tensors = dict.fromkeys(("q", "k", "v", "out", "lse"), torch.empty(2, 256, 8, 12).cuda())
    before = plans.build_plan.cache_info().currsize
    with pytest.raises(PlanError, match="multiple of 8"):
        plans.run_plan(geometry, tensors, 0)
    assert plans.build_plan.cache_info().currsize == before
