"""TE_ATTN_CHECK=1: compares the ranks' calls, as transfers carry bytes with no shape or dtype."""

from __future__ import annotations

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from te_attn._core.operands import Inputs, flatten
from te_attn._core.options import Options
from te_attn._torch.op.attend import gradient_needs
from te_attn._torch.parallel.group import Group

_OWN_CHOICES = ("backend", "deterministic", "packing", "packed_axis")  # of each rank


def check_agreement(
    inputs: Inputs, options: Options, comm_type: str, groups: Sequence[Group]
) -> None:
    """Raise the same error on every rank if any two differ."""
    if inputs.q.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    calls = [{"cp_comm_type": comm_type, **_describe(inputs, options)}]
    for group in groups:
        texts = group.gather_text(json.dumps(calls), inputs.q.device)
        calls = [call for text in texts for call in json.loads(text)]
    for name, expected in calls[0].items():
        for rank, call in enumerate(calls):
            if call[name] != expected:
                raise ValueError(
                    f"{name} is {call[name]} on context-parallel rank {rank} and {expected} on "
                    "rank 0; expected the same on every rank"
                )


def _describe(inputs: Inputs, options: Options) -> dict[str, str]:
    tensors = {
        "query_layer": inputs.q,
        "key_layer": inputs.k,
        "value_layer": inputs.v,
        "core_attention_bias": inputs.bias,
        "attention_mask": inputs.mask,
        "the queries' padding mask": inputs.q_rows.padding,
        "the keys' padding mask": inputs.kv_rows.padding,
        "softmax_offset": inputs.sink,
    }
    lengths = {
        "cu_seqlens_q": inputs.q_rows.cu_seqlens,
        "cu_seqlens_kv": inputs.kv_rows.cu_seqlens,
        "cu_seqlens_q_padded": inputs.q_rows.starts,
        "cu_seqlens_kv_padded": inputs.kv_rows.starts,
    }
    settings = options._asdict().items()
    return {
        **{name: _dtype_and_shape(tensor) for name, tensor in tensors.items()},
        **{name: str(None if each is None else each.tolist()) for name, each in lengths.items()},
        **{name: repr(value) for name, value in settings if name not in _OWN_CHOICES},
        "requires_grad (of any input, of the bias)": str(gradient_needs(flatten(inputs))),
    }


def _dtype_and_shape(tensor: Tensor | None) -> str:
    return "None" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
