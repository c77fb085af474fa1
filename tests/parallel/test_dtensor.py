"""DTensors on two real processes give what whole tensors give on one."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import functional

import te_attn
from harness.intercept import before_pass
from harness.ranks import Ranks
from te_attn.integrations import sdpa

BATCH, LENGTH, HEADS, SIZE = 2, 10, 4, 8
Q, KV = (BATCH, LENGTH, HEADS, SIZE), (BATCH, LENGTH, 2, SIZE)
QKV = {"query_layer": Q, "key_layer": KV, "value_layer": KV}
BIAS = {"core_attention_bias_type": "post_scale_bias"}
BOUNDS = torch.tensor([0, 4, 13], dtype=torch.int32)
HIDDEN = torch.arange(BATCH * HEADS * LENGTH * LENGTH).view(BATCH, HEADS, LENGTH, LENGTH) % 7 == 3

# The shapes of the tensors that get gradients, and the other arguments.
CALLS = {
    "grouped": (QKV, {}),
    "one_key_head": (QKV | dict.fromkeys(("key_layer", "value_layer"), (BATCH, 7, 1, SIZE)), {}),
    "shared_bias": (QKV | {"core_attention_bias": (1, 1, LENGTH, LENGTH)}, BIAS),
    "bias_by_head": (QKV | {"core_attention_bias": (1, HEADS, LENGTH, LENGTH)}, BIAS),
    "bias_by_entry": (QKV | {"core_attention_bias": (BATCH, 1, LENGTH, LENGTH)}, BIAS),
    "sink": (QKV | {"softmax_offset": (HEADS,)}, {"return_lse": True, "return_max_logit": True}),
    "alibi": (QKV, {"core_attention_bias_type": "alibi"}),
    "slopes": (QKV, {"core_attention_bias_type": "alibi", "alibi_slopes": torch.arange(4.0)}),
    "mask": (QKV, {"attn_mask_type": "arbitrary", "attention_mask": HIDDEN}),
    "padding": (QKV, {"attn_mask_type": "padding", "attention_mask": HIDDEN[:, 0, 0]}),
    "lengths": (QKV, {"attn_mask_type": "padding", "cu_seqlens_q": BOUNDS}),
    "dropout": (QKV, {"attention_dropout": 0.5}),
    "packed": ({"qkv_layer": (BATCH, LENGTH, HEADS, 3, SIZE)}, {"qkv_interleave_dim": -2}),
}


@pytest.fixture(scope="module")
def ranks():
    two = Ranks(2)
    yield two
    two.close()


def compare(function, shapes, placements, others_plain=False):
    """The first tensor is placed as asked. Returns the problems that this rank ran."""
    mesh = init_device_mesh("cpu", (2,) if len(placements) == 1 else (1, 2))
    torch.manual_seed(0)
    whole = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    placed = {}
    for name, tensor in whole.items():
        wanted = [Replicate()] * mesh.ndim if placed else placements
        is_plain = placed and others_plain
        copy = tensor.detach().clone()
        placed[name] = copy if is_plain else distribute_tensor(copy, mesh, wanted)
        placed[name].requires_grad_()

    def step(tensors, seed):
        torch.manual_seed(seed)
        results = function(**tensors)
        results = list(map(gathered, results if isinstance(results, tuple) else [results]))
        sum(result.sin().sum() for result in results if result.requires_grad).backward()
        return results + [gathered(tensor.grad) for tensor in tensors.values()]

    expected, problems = step(whole, 0), []
    with pytest.MonkeyPatch.context() as monkeypatch:
        before_pass(monkeypatch, "flash", "forward", problems.append)
        actual = step(placed, dist.get_rank())  # only the first rank's generator may count
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    return [(problem.batch, problem.heads) for problem in problems]


def gathered(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_call(name, placements, others_plain):
    shapes, keywords = CALLS[name]

    def attend(**tensors):
        return te_attn.attention(**tensors, **keywords, qkv_format="bshd")

    return compare(attend, shapes, placements, others_plain)


SHARES = {
    "batch": ([Shard(0)], (1, HEADS)),
    "heads": ([Shard(2)], (BATCH, 2)),
    "replicated": ([Replicate()], (BATCH, HEADS)),
    "two_dimensions": ([Shard(0), Shard(2)], (BATCH, 2)),
}


@pytest.mark.parametrize("others_plain", [False, True], ids=["dtensors", "plain"])
@pytest.mark.parametrize("by", SHARES)
@pytest.mark.parametrize("name", CALLS)
def test_each_rank_attends_over_its_share(name, by, others_plain, ranks):
    placements, share = SHARES[by]
    assert ranks.run(check_call, name, placements, others_plain) == [[share]] * 2


def check_module(qkv_format, axis, is_compiled):
    module = te_attn.DotProductAttention(
        HEADS, SIZE, attention_dropout=0.5, qkv_format=qkv_format, softmax_type="off-by-one"
    )
    shape, keywords = (LENGTH, BATCH, HEADS, SIZE), {}
    if qkv_format == "thd":
        shape = (13, HEADS, SIZE)
        keywords = {"cu_seqlens_q": BOUNDS, "cu_seqlens_kv": BOUNDS}
        keywords["attn_mask_type"] = "padding_causal"

    def attend(**tensors):
        return module(**tensors, **keywords)

    if is_compiled:
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    return compare(attend, dict.fromkeys(QKV, shape), [Shard(axis)])


@pytest.mark.parametrize(
    ("qkv_format", "axis", "is_compiled", "share"),
    [("sbhd", 1, False, (1, HEADS)), ("thd", 1, False, (2, 2)), ("sbhd", 2, True, (BATCH, 2))],
)
def test_the_module(qkv_format, axis, is_compiled, share, ranks):
    assert ranks.run(check_module, qkv_format, axis, is_compiled) == [[share]] * 2


def check_drop_in(axis, has_bias):
    shapes = dict.fromkeys(("query", "key", "value"), (BATCH, HEADS, LENGTH, SIZE))
    bias = {"attn_mask": (LENGTH, LENGTH)} if has_bias else {}
    with sdpa.patch():
        return compare(functional.scaled_dot_product_attention, shapes | bias, [Shard(axis)])


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("axis", "share"), [(0, (1, HEADS)), (1, (BATCH, 2))])
def test_the_sdpa_drop_in(axis, share, has_bias, ranks):
    assert ranks.run(check_drop_in, axis, has_bias) == [[share]] * 2


def check_refusals():
    mesh = init_device_mesh("cpu", (2,))

    def placed(placement, heads=HEADS):
        return distribute_tensor(torch.zeros(BATCH, LENGTH, heads, SIZE), mesh, [placement])

    def refuses(error, message, q, kv):
        with pytest.raises(error, match=message):
            te_attn.attention(q, kv, kv, qkv_format="bshd")

    by_sequence, by_head = placed(Shard(1)), placed(Shard(2))
    refuses(ValueError, "sharded by batch or by head", by_sequence, by_sequence)
    refuses(
        ValueError,
        "sharded by batch",
        DTensor.from_local(torch.zeros(Q), mesh, [Partial()]),
        by_head,
    )
    refuses(ValueError, "k has 3 along its heads", placed(Shard(2), 6), placed(Replicate(), 3))
    refuses(TypeError, "query_layer is a plain tensor", torch.zeros(Q), by_head)
    module = te_attn.DotProductAttention(HEADS, SIZE, qkv_format="bshd")
    cache = te_attn.InferenceParams(BATCH, 64, HEADS, SIZE, torch.float32, device="cpu")
    with pytest.raises(TypeError, match="DTensors cannot be used with inference_params"):
        module(by_head, by_head, by_head, inference_params=cache)


def test_other_placements_are_refused(ranks):
    ranks.run(check_refusals)


def run_example():
    runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/dtensor.py"))["attend"]("cpu")


def test_the_example(ranks):
    ranks.run(run_example)
