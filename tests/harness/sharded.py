"""Runs a whole problem through context parallelism, so that it is judged as any other."""

from functools import cache

import torch
import torch.distributed as dist

import te_attn
from harness.case import Case, packed, round_up
from harness.draw import draw_case
from harness.verdict import failure, refusal, report
from te_attn import context_parallel

MODES = ["p2p", "all_gather", "a2a", "a2a+p2p"]
SETTINGS = ("attention_dropout", "attention_type", "softmax_scale", "softcap", "return_max_logit")


@cache
def pairs():
    """Of four ranks: this one's pair of neighbours, and its pair across."""
    splits = ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    return [dist.new_subgroups_by_enumeration(split)[0] for split in splits]


def group_for(mode):
    if mode != "a2a+p2p":
        return dist.group.WORLD
    return pairs() if dist.get_world_size() == 4 else [dist.group.WORLD, None]


class _Replicated(torch.autograd.Function):
    """Every rank holds this tensor and computes the same loss, so gradients are averaged."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return (total / dist.get_world_size()).to(gradient)


def sharded_attention(case, mode):
    """Stands in for `te_attn.attention`: whole tensors go in and come out."""
    group, dim = group_for(mode), int(case.format == "bshd")

    def attention(*qkv, **keywords):
        def starts(side):
            name = f"cu_seqlens_{side}"
            return keywords.get(f"{name}_padded", keywords[name]) if case.format == "thd" else None

        def shard(tensor, axis, side="q"):
            if tensor is None:
                return None
            tensor = _Replicated.apply(tensor)
            if tensor.shape[axis] == 1:
                return tensor
            return context_parallel.shard(tensor, group, dim=axis, cu_seqlens_padded=starts(side))

        qkv = [shard(t, dim, side) for t, side in zip(qkv, ("q", "kv", "kv"), strict=False)]
        mask = keywords.get("attention_mask")
        mask_axis = 2 if case.mask_type == "arbitrary" else 3
        keywords |= {
            "qkv_layer": shard(keywords.get("qkv_layer"), dim),
            "kv_layer": shard(keywords.get("kv_layer"), dim, "kv"),
            "core_attention_bias": shard(keywords["core_attention_bias"], 2),
            "attention_mask": [shard(side, 3) for side in mask]
            if isinstance(mask, tuple)
            else shard(mask, mask_axis),
        }
        module = te_attn.DotProductAttention(
            case.heads,
            (case.head_qk, case.head_v),
            case.kv_heads,
            softmax_type=case.softmax_type,
            **{name: keywords.pop(name) for name in SETTINGS},
        )
        module.set_context_parallel_group(group, None, None, mode)
        sink, _ = keywords.pop("softmax_offset"), keywords.pop("return_lse")
        is_learnable = case.softmax_type == "learnable"
        state = {"softmax_offset": _Replicated.apply(sink)} if is_learnable else {}
        result = torch.func.functional_call(module, state, tuple(qkv), keywords)
        out, *rest = result if case.max_logit else [result]
        assert out.is_contiguous()
        out = context_parallel.gather(out, group, dim=dim, cu_seqlens_padded=starts("q"))
        return (out, *rest) if rest else out

    return attention


def draw_divisible(random, mode, ranks, head_sizes, dtypes, longest):
    """A drawn problem, grown until it divides among the ranks."""
    case = draw_case(random, head_sizes, dtypes, random.random() < 0.7, longest)
    chunks = 2 * ranks
    case = case.but(
        seq_q=round_up(case.seq_q, chunks),
        seq_kv=round_up(case.seq_kv, chunks),
        lse=False,
        prepared=False,
        gap=chunks if case.format == "thd" else 0,
        tail=0,
    )
    if case.format == "thd" and (case.has_bias_tensor or case.mask_type == "arbitrary"):
        case = case.but(format="bshd", gap=0)
    while "a2a" in mode and case.heads % ranks:
        more = 2 if case.kv_heads == case.heads else 1
        case = case.but(heads=2 * case.heads, kv_heads=more * case.kv_heads)
    is_self = (case.seq_q, case.lengths_q) == (case.seq_kv, case.lengths_kv)
    if case.dropout and mode != "a2a" and not is_self:
        # A bottom-right diagonal moves the blocks' positions, and the pattern with them.
        mask_type = case.mask_type.removesuffix("_bottom_right")
        case = case.but(mask_type=mask_type, bottom_right=False)
    return case


def on_rank_judge(cases, target, mode):
    """For each case, what is wrong with it or an empty string."""
    lines = []
    for case in cases:
        try:
            lines.append(failure(case, target, attention=sharded_attention(case, mode)))
        except te_attn.NoBackendError as error:
            lines.append(refusal(case, target, error))
    return [line and f"{mode} {line}" for line in lines]


def check_sharded(ranks, cases, target, mode):
    results = ranks.run(on_rank_judge, cases, target, mode)
    report(dict.fromkeys(line for lines in results for line in lines))


def essentials(size, **settings):
    """What Transformer Engine's users rely on, which no backend may decline."""
    return [
        Case(256, 256, kv_heads=2, mask_type="causal", max_logit=True, **settings),
        Case(128, 256, format="sbhd", bias_type="post_scale_bias", bias_axes="1hqk", **settings),
        Case(128, 128, mask_type="causal", dropout=0.2, **settings),
        packed([130, 0, 57], kv_heads=1, gap=2 * size, softmax_type="learnable", **settings),
        # With two ranks, one holds nothing but padding of the second sequence.
        packed([7, 1], gap=2 * size, **settings),
    ]
