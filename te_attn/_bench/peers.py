"""Other attention implementations, each called the way that suits it best."""

from __future__ import annotations

import contextlib
import importlib
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from te_attn._bench.case import Case
from te_attn._bench.entry import Entry, UnsupportedError
from te_attn._torch.internals import flash_attention_2, with_compiler_settings

_SDPA_FEATURES = {"top-left diagonal", "dropout", "mask", "unequal head sizes", "bias"}
_SDPA_REFUSALS = ("No available kernel", "No viable backend", "No execution plans")
_FLASH_FEATURES = {"bottom-right diagonal", "window", "thd", "determinism"}
_HEADS_FIRST = (1, 2)
_MOST_FLEX_KERNELS = 4096


def _require(case: Case, features: set[str], gpu: bool = False) -> None:
    if gpu and case.device.type != "cuda":
        raise UnsupportedError("needs a GPU")
    if missing := case.workload.features - features:
        raise UnsupportedError(f"does not offer {', '.join(sorted(missing))}")


def _require_flash_sizes(case: Case) -> None:
    row = case.workload
    if case.dtype.itemsize != 2:
        raise UnsupportedError(f"does not offer {row.dtype}")
    if any(head > 256 or head % 8 for head in (row.head_qk, row.head_v)):
        raise UnsupportedError("needs head sizes that are multiples of 8, up to 256")


def _visible(case: Case) -> Tensor:
    row = case.workload
    queries, keys = (torch.arange(seq, device=case.device) for seq in (row.seq_q, row.seq_kv))
    return case.visible(queries[:, None], keys)


def sdpa(case: Case) -> Entry:
    """torch's own choice of kernel. Anything but a causal mask is a tensor made beforehand."""
    row = case.workload
    needs_mask = {"mask", "window", "bottom-right diagonal"}
    if row.float32_bias and row.dtype != "float32":
        raise UnsupportedError("does not offer a float32 bias")
    if case.bias is not None and (row.mask_type, row.bias_type) != ("no_mask", "post_scale_bias"):
        raise UnsupportedError("does not offer a bias before the scale, or beside a mask")
    padding = {"padding"} if row.padding_mask else set()
    _require(case, _SDPA_FEATURES | needs_mask | padding | {"determinism"})
    mask = case.real_keys if row.padding_mask else case.bias
    if row.features & needs_mask:
        mask = torch.where(_visible(case), 0.0, -math.inf).to(case.dtype)[None, None]
    fixed_mask = None if mask is None else mask.detach()  # cuDNN refuses one that has a gradient

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(
            q,
            k,
            v,
            attn_mask=mask if q.requires_grad else fixed_mask,
            dropout_p=row.dropout,
            is_causal=row.causal and mask is None,
            enable_gqa=q.size(1) != k.size(1),
        )

    entry = Entry(attend, _HEADS_FIRST, case.trainable)
    # Left to itself it may take cuDNN, which builds a plan for each new length.
    return _confined_to(SDPBackend.FLASH_ATTENTION, entry) if row.growing_keys else entry


def cudnn(case: Case) -> Entry:
    """As far as SDPA reaches: cuDNN's own windows, lengths and other diagonal are beyond it."""
    _require(case, _SDPA_FEATURES, gpu=True)
    return _confined_to(SDPBackend.CUDNN_ATTENTION, sdpa(case))


def efficient(case: Case) -> Entry:
    """torch's memory-efficient kernel, which has no grouped heads of its own."""
    from torch.nn.attention.bias import causal_lower_right

    row = case.workload
    _require(case, row.features - {"block mask", "score function"}, gpu=True)
    entry = sdpa(case)
    kernel, group = entry.attend, row.heads // row.kv_heads
    if row.features == {"bottom-right diagonal"}:
        diagonal = causal_lower_right(row.seq_q, row.seq_kv)
        kernel = partial(scaled_dot_product_attention, attn_mask=diagonal)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if group == 1:
            return kernel(q, k, v)
        if row.seq_q == 1 and row.mask_type == "no_mask" and case.bias is None:
            return kernel(q.reshape(row.batch, row.kv_heads, group, -1), k, v)
        return kernel(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))

    return _confined_to(SDPBackend.EFFICIENT_ATTENTION, entry._replace(attend=attend))


def _confined_to(backend: SDPBackend, entry: Entry) -> Entry:
    """SDPA with one kernel. It refuses a call by warning of each reason, and then raising."""

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            try:
                yield
            except RuntimeError as error:
                if any(refusal in str(error) for refusal in _SDPA_REFUSALS):
                    raise UnsupportedError("torch has no such kernel for this call") from error
                raise

    return entry._replace(context=context)


def fa2(case: Case) -> Entry:
    """The FlashAttention-2 kernels inside torch."""
    row = case.workload
    _require(case, _FLASH_FEATURES | {"dropout"}, gpu=True)
    _require_flash_sizes(case)
    cu_seqlens = case.cu_seqlens if row.format == "thd" else None
    rest = (cu_seqlens, cu_seqlens, row.seq_q, row.seq_kv, row.dropout, row.causal, False)
    window = {"window_size_left": row.window, "window_size_right": 0} if row.window >= 0 else {}
    return Entry(lambda q, k, v: flash_attention_2(q, k, v, *rest, **window)[0])


def fa4(case: Case) -> Entry:
    row = case.workload
    extras = {"padding", "softcap", "sink", "unequal head sizes"}
    _require(case, _FLASH_FEATURES | extras, gpu=True)
    _require_flash_sizes(case)
    try:
        cute = importlib.import_module("flash_attn.cute")
    except ImportError as error:
        raise UnsupportedError(f"needs the package flash-attn-4 ({error})") from None
    options: dict[str, Any] = {
        "causal": row.causal,
        "window_size": (row.window, 0) if row.window >= 0 else (None, None),
        "learnable_sink": case.trainable.get("sink"),
        "softcap": row.softcap,
        "deterministic": row.deterministic,
    }
    if row.format == "thd":
        options["cu_seqlens_q"] = options["cu_seqlens_k"] = case.cu_seqlens
        options["max_seqlen_q"] = options["max_seqlen_k"] = max(row.lengths)
    elif row.lengths:
        options["seqused_q"] = options["seqused_k"] = case.cu_seqlens.diff()
    kernel = cute.flash_attn_varlen_func if row.lengths else cute.flash_attn_func
    return Entry(lambda q, k, v: kernel(q, k, v, **options)[0], trainable=case.trainable)


def plain(case: Case) -> Entry:
    """Two matrix products and a softmax, in the inputs' precision."""
    row = case.workload
    _require(case, {"top-left diagonal", "bottom-right diagonal", "window", "mask"})
    hidden = ~_visible(case)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if row.heads != row.kv_heads:
            k, v = (x.repeat_interleave(row.heads // row.kv_heads, 1) for x in (k, v))
        scores = (q * case.scale) @ k.mT
        return scores.masked_fill_(hidden[:, : k.size(2)], -math.inf).softmax(-1) @ v

    return Entry(attend, _HEADS_FIRST)


def flex(case: Case) -> Entry:
    """Compiled FlexAttention, with its block mask made beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    row = case.workload
    _require(case, row.features - {"dropout", "pages"})
    packed = row.format == "thd"
    if packed and row.features & {"mask", "bias"}:
        raise UnsupportedError("does not offer a mask or a bias within each packed sequence")
    block_mask = case.block_mask
    if row.mask_type != "no_mask" and block_mask is None:
        batch = row.batch if "padding" in row.features else None
        sizes = case.q.size(-3), case.k.size(-3)
        block_mask = create_block_mask(_flex_mask(case), batch, None, *sizes, device=case.device)
    options: dict[str, Any] = {
        "score_mod": case.score_fn or _flex_score(case),
        "block_mask": block_mask,
        "enable_gqa": row.heads != row.kv_heads,
    }

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if packed:
            q, k, v = q[None], k[None], v[None]
        if row.sink:
            out, lse = flex_attention(q, k, v, **options, return_lse=True)
            kept = torch.sigmoid(lse - case.trainable["sink"][:, None])
            out = (out * kept[..., None]).to(q.dtype)
        else:
            out = flex_attention(q, k, v, **options)  # type: ignore[assignment]
        return out[0] if packed else out

    # Every row compiles the same function again.
    limits = {
        "recompile_limit": _MOST_FLEX_KERNELS,
        "accumulated_recompile_limit": _MOST_FLEX_KERNELS,
    }
    context = partial(with_compiler_settings, limits)
    compiled = torch.compile(attend, dynamic=False, fullgraph=True)
    return Entry(compiled, (0, 1) if packed else _HEADS_FIRST, case.trainable, context)


def _flex_mask(case: Case) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    lengths = case.cu_seqlens.diff()
    if case.workload.format == "thd":
        owner = torch.repeat_interleave(lengths)
        return lambda _, __, query, key: case.visible(query, key) & (owner[query] == owner[key])
    if case.workload.lengths:
        return lambda batch, _, query, key: (
            case.visible(query, key) & (query < lengths[batch]) & (key < lengths[batch])
        )
    return lambda _, __, query, key: case.visible(query, key)


def _flex_score(case: Case) -> Callable[..., Tensor]:
    row, bias = case.workload, case.bias
    if bias is not None and row.key_bias:
        bias = bias.flatten(1)
    factor = case.scale if row.bias_type == "pre_scale_bias" else 1.0

    def change(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if row.softcap:
            score = row.softcap * torch.tanh(score / row.softcap)
        if bias is not None:
            value = bias[batch, key] if row.key_bias else bias[batch * 0, head, query, key]
            score = score + factor * value
        if row.bias_type == "alibi":
            score = score + case.alibi(head, query, key)
        return score

    return change
