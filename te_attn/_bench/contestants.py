"""Who can be timed: te_attn's backends, and the peers."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from te_attn._bench import eight_bits, peers
from te_attn._bench.case import Case
from te_attn._bench.entry import Entry, environment
from te_attn._bench.workload import Workload
from te_attn._core.operands import Operands
from te_attn._core.options import Options
from te_attn._torch.arguments.scores import prepare_mask
from te_attn._torch.module import DotProductAttention
from te_attn._torch.op.attend import attend_checked


def ours(backend: str | None, case: Case) -> Entry:
    row = case.workload
    if row.page_size:
        return _paged(backend, case)
    module = DotProductAttention(
        row.heads,
        (row.head_qk, row.head_v),
        num_gqa_groups=row.kv_heads,
        attention_dropout=row.dropout,
        qkv_format=row.format,
        attn_mask_type=row.mask_type,
        window_size=(row.window, 0) if row.window >= 0 else None,
        bottom_right_diagonal=None if row.causal else False,
        attention_type="self" if row.seq_q == row.seq_kv else "cross",
        softmax_type="learnable" if row.sink else "vanilla",
        softcap=row.softcap,
        backend=backend,
    )
    trainable = dict(case.trainable)
    if row.sink:
        trainable["sink"] = module.softmax_offset = torch.nn.Parameter(trainable["sink"].detach())

    def chosen() -> str:
        return module.last_selection.backend if module.last_selection and not backend else ""

    return Entry(
        partial(module, **_forward_arguments(row, case)),
        swap=(0, 1) if row.format == "sbhd" else None,
        trainable=trainable,
        note=chosen,
    )


def _paged(backend: str | None, case: Case) -> Entry:
    """Reads a full cache. InferenceParams would also append to it, which no peer's time holds."""
    row = case.workload
    k, v, page_table = case.pages
    ends = row.seq_kv * torch.arange(row.batch + 1, dtype=torch.int32, device=case.device)
    operands = Operands(case.q, k, v, kv_cu_seqlens=ends, page_table=page_table)
    options = Options(kv_format="paged", mask_type="padding", backend=backend)
    return Entry(lambda *_: attend_checked(operands, options)[0])


def _forward_arguments(row: Workload, case: Case) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    if row.padding_mask:
        arguments["attention_mask"] = ~case.real_keys
    elif row.lengths:
        arguments["cu_seqlens_q"] = arguments["cu_seqlens_kv"] = case.cu_seqlens
    if row.format == "thd":
        arguments["max_seqlen_q"] = arguments["max_seqlen_kv"] = max(row.lengths)
    if case.mask is not None:
        arguments["attention_mask"] = case.mask[None, None]
    if case.block_mask is not None:
        arguments["attention_mask"] = prepare_mask(case.block_mask)
    if case.score_fn:
        arguments["score_fn"] = case.score_fn
    if row.bias_type != "no_bias":
        arguments["core_attention_bias_type"] = row.bias_type
        arguments["core_attention_bias"] = case.bias
    return arguments


def _flash_sm80(case: Case) -> Entry:
    return ours("flash", case)._replace(context=partial(environment, TE_ATTN_FLASH_FAMILY="sm80"))


def _with_switch(variable: str, case: Case) -> Entry:
    return ours(None, case)._replace(context=partial(environment, **{variable: "1"}))


def _tuned(case: Case) -> Entry:
    """Autotuned afresh, with a cache that lasts as long as the entry."""
    folder = tempfile.TemporaryDirectory(prefix="te_attn-")
    return ours(None, case)._replace(
        context=lambda: environment(TE_ATTN_AUTOTUNE="1", TE_ATTN_CACHE_DIR=folder.name)
    )


OURS: dict[str, Callable[[Case], Entry]] = {
    "auto": partial(ours, None),
    "tuned": _tuned,
    "flash": partial(ours, "flash"),
    "flash-sm80": _flash_sm80,
    "precise": partial(_with_switch, "TE_ATTN_PRECISE"),
    "batch-invariant": partial(_with_switch, "TE_ATTN_BATCH_INVARIANT"),
    "fused": partial(ours, "fused"),
    "unfused": partial(ours, "unfused"),
    **eight_bits.OURS,
}
PEERS: dict[str, Callable[[Case], Entry]] = {
    "cudnn": peers.cudnn,
    "fa2": peers.fa2,
    "efficient": peers.efficient,
    "fa4": peers.fa4,
    "flex": peers.flex,
    "sdpa": peers.sdpa,
    "plain": peers.plain,
    **eight_bits.PEERS,
}
CONTESTANTS = OURS | PEERS
