"""`precise=True`: gradients stay near float64 when keys and values have a large common part."""

import os
from functools import cache, partial
from pathlib import Path
from random import Random

import pytest
import torch

import te_attn
from harness import Case, check, make_data, packed, run, targets
from harness.draw import SEED, draw_case
from harness.dropout import recover_keep
from harness.reference import reference
from harness.switches import precise
from te_attn._bench import precision
from te_attn._bench.capture import Capture, capture, file_name

BAR = 0.015  # of a head's error, relative to its exact result
COMMON_KEY, COMMON_VALUE, COMMON_DIMENSIONS = 128, 4, 8

every_backward = pytest.mark.parametrize(
    ("target", "backward"),
    [
        *(t.param("") for t in (targets.FLASH_CPU, targets.UNFUSED_CPU, targets.UNFUSED_GPU)),
        *(
            family.param(backward, suffix=f"-{backward}")
            for family in targets.FLASH_FAMILIES
            for backward in ("one_pass", "two_pass")
        ),
    ],
)

CAUSAL = Case(300, 300, mask_type="causal")
LENGTHS = {"lengths_q": (300, 170), "lengths_kv": (300, 170)}
# In these a row of the scores' gradient sums to zero, so the common key adds nothing to exact dq.
CANCELLING = {
    "causal": CAUSAL,
    "short": Case(48, 48, mask_type="causal"),
    "d32": CAUSAL.but(head_qk=32, head_v=32),
    "d128_grouped": CAUSAL.but(head_qk=128, head_v=128, kv_heads=1),
    "d256": CAUSAL.but(head_qk=256, head_v=256, batch=1),
    "d320": CAUSAL.but(head_qk=320, head_v=320, batch=1),
    "d512": CAUSAL.but(head_qk=512, head_v=512, batch=1, heads=2, kv_heads=1),
    "cross": Case(333, 150),
    "window": Case(200, 450, mask_type="causal_bottom_right", window=(70, 0)),
    "thd": packed([257, 0, 90], gap=8),
    "left_padding": CAUSAL.but(mask_type="padding_causal", padding="left", **LENGTHS),
    "holes": Case(100, 300, mask_type="padding", padding="holes", **LENGTHS).but(
        lengths_q=(100, 100)
    ),
    "mask": CAUSAL.but(mask_type="arbitrary"),
    "bias": CAUSAL.but(bias_type="post_scale_bias", bias_axes="1hqk"),
    "alibi": CAUSAL.but(bias_type="alibi"),
    "dropout": CAUSAL.but(dropout=0.2),
    "d32_dropout": CAUSAL.but(head_qk=32, head_v=32, dropout=0.2),
    "d80_mask": CAUSAL.but(head_qk=80, head_v=80, mask_type="arbitrary"),
    "d256_bias": CAUSAL.but(head_qk=256, head_v=256, batch=1, bias_type="post_scale_bias"),
}
# In these it does not, and a correction that took it to would remove a true part of dq.
NOT_CANCELLING = {
    "sink": CAUSAL.but(softmax_type="learnable"),
    "lse": CAUSAL.but(lse=True),
    "softcap": CAUSAL.but(softcap=4.0),
    "all": CAUSAL.but(softmax_type="learnable", lse=True, softcap=4.0, dropout=0.1),
}
CASES = CANCELLING | NOT_CANCELLING


def with_common_parts(case, device):
    """The keys' lies where queries are zero, so it moves no score past a sink or a softcap."""
    data = make_data(case, device)
    data.q[..., :COMMON_DIMENSIONS] = 0
    data.k[..., :COMMON_DIMENSIONS] += COMMON_KEY * data.k[:, :1, :, :COMMON_DIMENSIONS].sign()
    data.v += COMMON_VALUE * data.v[:, :1]
    return data


def worst_errors(case, target, data, results=None):
    results = results or run(case, target, data)
    with target.active():
        keep = recover_keep(case, data, target.backend, te_attn.attention) if case.dropout else None
    expected = reference(case, data, keep)

    def by_head(tensor):
        return tensor.transpose(0, 2).flatten(1).norm(dim=1)

    return {
        name: (by_head(results[name] - expected[name]) / by_head(expected[name])).max().item()
        for name in precision.RESULTS
    }


def assert_within_the_bar(errors):
    assert all(error < BAR for error in errors.values()), errors


@every_backward
@pytest.mark.parametrize("name", CASES)
def test_a_large_common_key_leaves_gradients_exact(target, backward, name):
    target.require()
    case = CASES[name].but(backward=backward)
    data = with_common_parts(case, target.device)
    assert_within_the_bar(worst_errors(case, precise(target), data))
    if name in CANCELLING:
        assert worst_errors(case, target, data)["dq"] > 2 * BAR


@every_backward
@pytest.mark.parametrize("hidden_by", ["mask", "bias", "causality"])
def test_a_huge_hidden_key_stays_out_of_the_gradients(target, backward, hidden_by):
    target.require()
    case = {
        "mask": Case(200, 200, mask_type="arbitrary", mask_axes="111k"),
        "bias": Case(200, 200, bias_type="post_scale_bias", bias_axes="111k", bias_grad=False),
        "causality": Case(100, 200, mask_type="causal"),
    }[hidden_by].but(backward=backward)
    data = make_data(case, target.device)
    key = torch.arange(200, device=target.device)
    hidden = key >= 100 if hidden_by == "causality" else key % 3 == 0
    if hidden_by == "mask":
        data.hidden[:] = hidden
    if hidden_by == "bias":
        data.bias[..., hidden] = -torch.inf
    data.k[:, hidden] *= 1e6
    assert_within_the_bar(worst_errors(case, precise(target), data))


# Each function of bidirectional attention, and the case that it amounts to.
SCORE_FUNCTIONS = {
    "scale": (lambda score, *_: 2 * score, {"scale": 0.25}),
    "softcap": (lambda score, *_: 4 * torch.tanh(score / 4), {"softcap": 4.0}),
    "hiding": (
        lambda score, _, __, query, key: torch.where(key <= query, score, -torch.inf),
        {"mask_type": "causal"},
    ),
}


@pytest.mark.parametrize("name", SCORE_FUNCTIONS)
@targets.on([targets.AUTO_CPU, targets.AUTO_GPU])
def test_with_a_score_function(target, name):
    target.require()
    case, (function, equivalent) = Case(300, 300, backward="one_pass"), SCORE_FUNCTIONS[name]
    data = with_common_parts(case, target.device)
    results = run(case, precise(target), data, partial(te_attn.attention, score_fn=function))
    assert_within_the_bar(worst_errors(case.but(**equivalent), target, data, results))


@targets.on(targets.OWN_BACKENDS)
def test_drawn_problems(target):
    random, sizes = Random(f"{SEED} precise"), [(64, 64), (128, 128), (24, 40)]
    cases = [draw_case(random, sizes, ["bf16", "fp16"], n % 6 > 0, 200) for n in range(24)]
    check(cases, precise(target))


@targets.on(targets.OWN_BACKENDS)
def test_padding_that_holds_infinities_still_gives_zeros(target):
    lengths = {"lengths_q": (200, 40), "lengths_kv": (200, 40)}
    case = Case(200, 200, mask_type="padding", padding="holes", garbage="inf", **lengths)
    check([case, case.but(head_qk=128, head_v=128, dtype="fp16")], precise(target))


@targets.on(targets.OWN_BACKENDS)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(("seq_q", "seq_kv"), [(700, 700), (1, 3000)])
def test_values_of_one_give_one(target, dtype, seq_q, seq_kv):
    target.require()
    case = Case(seq_q, seq_kv, 1, mask_type="causal_bottom_right", dtype=dtype, train=False)
    for values in ("normal", "peaked"):
        data = make_data(case.but(values=values), target.device)
        data.v.fill_(1)
        assert (run(case, precise(target), data)["out"] == 1).all()


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_values_of_one_give_one_by_default_on_the_cpu(dtype):
    case = CAUSAL.but(dtype=dtype, values="peaked", train=False)
    data = make_data(case, "cpu")
    data.v.fill_(1)
    assert (run(case, targets.FLASH_CPU, data)["out"] == 1).all()


@targets.on(targets.OWN_BACKENDS)
def test_one_more_tensor_of_the_outputs_size_is_saved(target):
    def saved_bytes(target):
        sizes = []

        def note(tensor):
            sizes.append(tensor.nbytes)
            return tensor

        with target.active(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            te_attn.attention(q, q, q)
        return sum(sizes)

    target.require()
    q = torch.randn(128, 2, 4, 64, dtype=torch.bfloat16, device=target.device, requires_grad=True)
    assert 0 < saved_bytes(precise(target)) - saved_bytes(target) <= q.nbytes


@cache
def pretrained(model, device):
    """TE_ATTN_TEST_ACTIVATIONS names a folder from `precision --save`, for an offline machine."""
    if folder := os.environ.get("TE_ATTN_TEST_ACTIVATIONS"):
        layers = Capture.load(Path(folder, file_name(model))).layers
    else:
        pytest.importorskip("transformers")
        layers = capture(model, 512).layers
    return layers, precision.exact_results(layers, torch.device(device))


@pytest.mark.hub
@every_backward
@pytest.mark.parametrize("model", ["EleutherAI/pythia-14m", "distilbert/distilgpt2"])
def test_every_head_of_a_pretrained_model(target, backward, model):
    def worst(precise):
        attend = partial(precision.ours, backend=target.backend, precise=precise)
        errors = precision.head_errors(attend, *pretrained(model, target.device))
        return {name: by_head.max().item() for name, by_head in errors.items()}

    with target.active(backward=backward):
        assert_within_the_bar(worst(precise=True))
        assert worst(precise=False)["dq"] > BAR
