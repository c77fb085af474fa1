"""Policies give each packed sequence what a call with its mask would."""

import pytest
import torch

import te_attn
from harness import Call, make_data, packed, targets
from harness.dropout import shared_pattern
from harness.error_rule import Rule

LENGTHS = (70, 33, 0, 150, 9, 20), (90, 33, 5, 140, 30, 64)
# Sequences, mask type, window and diagonal. Two policies are alike, and one has no sequence.
POLICIES = [
    ([1, 4], "padding_causal", (12, 0), None),
    ([0], "padding", (5, 9), False),
    ([2, 3], "padding_causal_bottom_right", None, None),
    ([], "padding", None, None),
    ([5], "padding_causal", (12, 0), None),
]
MODULE_SETTINGS = ("attention_dropout", "softmax_scale", "softcap", "return_max_logit")
PLAIN_ONLY = ("attn_mask_type", "window_size", "attention_type", "return_lse", "softmax_offset")


def policy(ids, mask_type="padding", window=None, diagonal=None, device="cpu"):
    return {
        "sequence_ids": torch.tensor(ids, dtype=torch.int64, device=device),
        "mask_type": mask_type,
        "window_size": window,
        "bottom_right_diagonal": diagonal,
    }


def by_policy(case, device):
    """Stands in for `te_attn.attention`."""
    policies = [policy(*each, device=device) for each in POLICIES]

    def attention(*qkv, **keywords):
        settings = {name: keywords.pop(name) for name in MODULE_SETTINGS}
        settings |= {"softmax_type": case.softmax_type, "window_size": (1, 0)}
        module = te_attn.DotProductAttention(case.heads, case.head_qk, case.kv_heads, **settings)
        state = {name: keywords[name] for name, _ in module.named_parameters()}
        keywords = {name: value for name, value in keywords.items() if name not in PLAIN_ONLY}
        keywords["thd_attention_policies"] = policies
        return torch.func.functional_call(module, state, qkv, keywords)

    return attention


def hidden_by_policies(case, device):
    hidden = torch.zeros(case.shape("b1qk"), dtype=torch.bool, device=device)
    distance = torch.arange(case.seq_kv) - torch.arange(case.seq_q)[:, None]
    for ids, mask_type, window, _ in POLICIES:
        left, right = window or (case.seq_q + case.seq_kv, 0)
        for sequence in ids:
            excess = case.lengths_kv[sequence] - case.lengths_q[sequence]
            shifted = distance - excess * ("bottom_right" in mask_type)
            hidden[sequence] = ((shifted < -left) | (shifted > right)).to(device)
    return hidden


FEATURES = {
    "plain": {},
    "gaps": {"gap": 8, "tail": 5, "max_seqlen": False, "packing": "2hd", "declared": True},
    "scores": {"softcap": 3.0, "softmax_type": "learnable", "max_logit": True},
    "bias_and_dropout": {"bias_type": "post_scale_bias", "bias_axes": "1hqk", "dropout": 0.25},
}


@pytest.mark.parametrize("features", FEATURES)
@targets.on([*targets.OWN_BACKENDS, targets.AUTO_GPU])
def test_results_are_those_of_the_same_masks_written_out(target, features):
    case = packed(*LENGTHS, "padding", kv_heads=2, **FEATURES[features])
    with target.active():
        data = make_data(case, target.device)
        results = Call(case, data)(by_policy(case, target.device))
        keep = shared_pattern(case, target.device) if case.dropout else None
    data.hidden = hidden_by_policies(case, target.device)
    assert not Rule(case, data, keep).violations(results)


def packed_call(device="cpu", dtype=torch.float32):
    """Three sequences, with more keys than queries."""
    torch.manual_seed(0)
    qkv = [torch.randn(rows, 2, 16, device=device, dtype=dtype) for rows in (12, 21, 21)]
    lengths = {"cu_seqlens_q": [0, 3, 8, 12], "cu_seqlens_kv": [0, 7, 14, 21]}
    keywords = {n: torch.tensor(v, dtype=torch.int32, device=device) for n, v in lengths.items()}
    return qkv, {"qkv_format": "thd", **keywords}


@pytest.mark.parametrize("dispatch", ["auto", "grouped"])
@pytest.mark.parametrize(
    ("of_module", "of_call", "of_policy", "used"),
    [
        (None, None, None, True),
        (False, None, None, False),
        (False, True, None, True),
        (True, True, False, False),
    ],
)
def test_the_nearest_diagonal_counts(of_module, of_call, of_policy, used, dispatch):
    qkv, keywords = packed_call()
    out = te_attn.DotProductAttention(2, 16, bottom_right_diagonal=of_module)(
        *qkv,
        **keywords,
        bottom_right_diagonal=of_call,
        thd_attention_policies=[policy([0, 1, 2], "padding", (1, 1), of_policy)],
        thd_attention_policy_dispatch=dispatch,
    )
    band = {"attn_mask_type": "padding", "window_size": (1, 1), "bottom_right_diagonal": used}
    torch.testing.assert_close(out, te_attn.attention(*qkv, **keywords, **band))


def two_policies(first, second, device="cpu"):
    policies = [policy(first, device=device), policy(second, "padding_causal", device=device)]
    return {"thd_attention_policies": policies}


def test_one_graph_serves_any_ids_and_shows_wrong_ones():
    module, (qkv, keywords) = te_attn.DotProductAttention(2, 16), packed_call()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    compiled(*qkv, **keywords, **two_policies([0, 1], [2]))
    with torch.compiler.set_stance("fail_on_recompile"):
        other = two_policies([2, 0], [1])
        assert torch.equal(compiled(*qkv, **keywords, **other), module(*qkv, **keywords, **other))
        for wrong in ([0], [3], [-1], [2**40]):
            assert compiled(*qkv, **keywords, **two_policies([0, 1], wrong)).isnan().all()


def test_no_value_is_needed_on_the_host():
    qkv, keywords = packed_call("meta")
    out = te_attn.DotProductAttention(2, 16)(*qkv, **keywords, **two_policies([0, 2], [1], "meta"))
    assert out.shape == (12, 32)


@pytest.mark.gpu
def test_a_captured_call_follows_its_ids(monkeypatch):
    module, (qkv, keywords) = te_attn.DotProductAttention(2, 16), packed_call("cuda", torch.half)
    captured, other = (two_policies(*ids, "cuda") for ids in (([0, 1], [2]), ([1, 2], [0])))
    expected = module(*qkv, **keywords, **other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = module(*qkv, **keywords, **captured)
    first, second = (each["sequence_ids"] for each in captured["thd_attention_policies"])
    first += 1
    graph.replay()
    assert out.isnan().all()
    second.zero_()
    graph.replay()
    assert torch.equal(out, expected)
    monkeypatch.setenv("TE_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match="sequence 1 2 times"):
        module(*qkv, **keywords, **two_policies([0, 1], [1], "cuda"))


WHOLE = policy([0, 1, 2])


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        ([], "is empty"),
        (WHOLE, "expected a list"),
        ([[0, 1, 2]], r"\[0\] is of type list"),
        ([{**WHOLE, "window": None}], "has the keys"),
        ([{"sequence_ids": WHOLE["sequence_ids"]}], "has the keys"),
        ([{**WHOLE, "mask_type": "causal"}], "expected a padding type"),
        ([{**WHOLE, "window_size": 3}], "window_size is 3"),
        ([{**WHOLE, "bottom_right_diagonal": "no"}], "expected a bool"),
        ([{**WHOLE, "sequence_ids": [0, 1, 2]}], "expected a tensor"),
        ([{**WHOLE, "sequence_ids": torch.zeros(3)}], "float32"),
        ([policy([[0, 1, 2]])], "expected one axis"),
        ([policy([0, 1])], "hold 2 sequence_ids"),
        ([policy([0, 1]), policy([1])], "sequence 1 2 times"),
        ([policy([0, 1, 3])], "sequence 2 0 times"),
    ],
)
def test_a_bad_policy_is_named(policies, message):
    qkv, keywords = packed_call()
    with pytest.raises((TypeError, ValueError), match=message):
        te_attn.DotProductAttention(2, 16)(*qkv, **keywords, thd_attention_policies=policies)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attn_mask_type", "padding"),
        ("window_size", (1, 0)),
        ("attention_mask", torch.zeros(3, 7, dtype=torch.bool)),
        ("inference_params", te_attn.InferenceParams(3, 8, 2, 16, torch.float32, device="cpu")),
        ("thd_attention_policy_dispatch", "padded"),
    ],
)
def test_what_contradicts_policies_is_refused(name, value):
    qkv, keywords = packed_call()
    keywords |= {"thd_attention_policies": [WHOLE], name: value}
    with pytest.raises(ValueError, match=f"{name} is"):
        te_attn.DotProductAttention(2, 16)(*qkv, **keywords)


def test_policies_need_thd():
    q = torch.zeros(4, 3, 2, 16)
    with pytest.raises(ValueError, match="qkv_format is 'sbhd'; expected 'thd'"):
        te_attn.DotProductAttention(2, 16)(q, q, q, thd_attention_policies=[WHOLE])
