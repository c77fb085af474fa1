"""The rows and contestants that compare 8 bits with 16."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from te_attn._bench.case import Case
from te_attn._bench.entry import Entry, UnsupportedError
from te_attn._bench.workload import Workload, make_row
from te_attn._core.operands import Operands
from te_attn._core.options import Options
from te_attn._core.problem import MOST_DECODED_ROWS
from te_attn._torch.arguments.qkv import E4M3
from te_attn._torch.op.attend import attend_checked
from te_attn._torch.selection.record import Record

GROUP = "eight-bits"
# The reference has the 16-bit values. Rounding them to e4m3 alone changes the output by 5%.
_E4M3_TOLERANCE, _QUANTIZED_TOLERANCE = 0.1, 0.045
_OUTPUT_SCALE = 64  # of cuDNN's e4m3 output, which no normal value then saturates


def eight_bit_rows() -> Iterator[Workload]:
    """The dense grid from head size 128 up, and steps over long caches."""
    masks = {"full": "no_mask", "causal": "causal"}
    for head, mask, seq in itertools.product((128, 256), masks, (1024, 4096, 16384)):
        name, heads = f"8bit-d{head}-s{seq // 1024}k-{mask}", (2048 // head,) * 2
        named = {"mask_type": masks[mask], "modes": ("forward",)}
        yield make_row(GROUP, name, 16384 // seq, seq, heads, head, **named)
    for (batch, keys), page_size in itertools.product(((32, 8192), (1, 131072)), (0, 16)):
        name = f"8bit-decode-b{batch}" + "-paged" * bool(page_size)
        step = {"seq_q": 1, "mask_type": "no_mask", "modes": ("forward",), "page_size": page_size}
        yield make_row(GROUP, name, batch, keys, (32, 8), 128, **step)


def e4m3(case: Case) -> Entry:
    """Inputs that were rounded beforehand. In a step of decoding, only the cache is."""
    row, options = case.workload, _options(case)
    operands = Operands(case.q, case.k, case.v)
    if row.page_size:
        k, v, table = case.pages
        ends = row.seq_kv * torch.arange(row.batch + 1, dtype=torch.int32, device=case.device)
        operands = Operands(case.q, k, v, kv_cu_seqlens=ends, page_table=table)
        options = options._replace(kv_format="paged", mask_type="padding")
    for name in "kv" if row.seq_q <= MOST_DECODED_ROWS else "qkv":
        stored, descale = _rounded(getattr(operands, name))
        operands = operands._replace(**{name: stored, f"{name}_descale": descale})

    def attend(q: Tensor, *_: Tensor) -> Tensor:
        if q.requires_grad:
            raise UnsupportedError("has no backward")
        return attend_checked(operands, options)[0]

    return Entry(attend, tolerance=_E4M3_TOLERANCE)


def quantizing(case: Case) -> Entry:
    """`fp8=True`, with the time that quantising takes."""
    if case.workload.page_size:
        raise UnsupportedError("does not quantise a paged cache")
    options, record = _options(case)._replace(fp8=True), Record()
    return Entry(
        lambda *qkv: attend_checked(Operands(*qkv), options, record)[0],
        note=lambda: "8 bits" if record.selection and record.selection.uses_fp8 else "16 bits",
        tolerance=_QUANTIZED_TOLERANCE,
    )


def cudnn_fp8(case: Case) -> Entry:
    """cuDNN's forward, as Transformer Engine runs it: q, k, v, P and the output are all e4m3."""
    row = case.workload
    _options(case)
    if row.page_size or row.seq_q != row.seq_kv or case.device.type != "cuda":
        raise UnsupportedError("is timed only on a GPU, with as many queries as keys")
    try:
        cudnn: Any = importlib.import_module("cudnn")
    except ImportError as error:
        raise UnsupportedError(f"needs the package nvidia-cudnn-frontend ({error})") from None
    stored, descales = zip(
        *(_rounded(x.transpose(1, 2)) for x in (case.q, case.k, case.v)), strict=True
    )
    # P's descale and scale, and the output's scale.
    scales = [*descales, *torch.tensor([1 / 448, 448, _OUTPUT_SCALE], device=case.device)]
    given = [*stored, *(scale.view(1, 1, 1, 1) for scale in scales)]
    out = torch.empty_like(case.dout, dtype=E4M3).transpose(1, 2)
    results = [out, *torch.empty(2, 1, 1, 1, 1, device=case.device)]  # and two running maxima

    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    types = dict.fromkeys(("intermediate_data_type", "compute_data_type"), cudnn.data_type.FLOAT)
    graph = cudnn.pygraph(io_data_type=cudnn.data_type.FP8_E4M3, handle=handle, **types)

    def described(node: Any, x: Tensor) -> Any:
        kind = cudnn.data_type.FP8_E4M3 if x.dtype == E4M3 else cudnn.data_type.FLOAT
        return node.set_dim(list(x.shape)).set_stride(list(x.stride())).set_data_type(kind)

    inputs = [described(graph.tensor(list(x.shape), list(x.stride())), x) for x in given]
    named = {"attn_scale": case.scale, "use_causal_mask": row.causal, "generate_stats": False}
    out_node, _, *maxima = graph.sdpa_fp8(*inputs, **named)
    pairs = zip([out_node, *maxima], results, strict=True)
    outputs = [described(node, x).set_output(True) for node, x in pairs]
    try:
        graph.build([cudnn.heur_mode.A])
    except cudnn.cudnnGraphNotSupportedError as error:
        raise UnsupportedError("cuDNN has no such kernel") from error
    workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device=case.device)
    buffers = dict(zip([*inputs, *outputs], [*given, *results], strict=True))

    def attend(q: Tensor, *_: Tensor) -> Tensor:
        if q.requires_grad:
            raise UnsupportedError("is timed only forward")
        graph.execute(buffers, workspace, handle=handle)
        return out

    return Entry(
        attend, swap=(1, 2), tolerance=_E4M3_TOLERANCE, decode=lambda x: x.float() / _OUTPUT_SCALE
    )


def _options(case: Case) -> Options:
    row = case.workload
    if others := row.features - {"pages", "unequal head sizes"}:
        raise UnsupportedError(f"is not timed with {', '.join(sorted(others))}")
    return Options(mask_type=row.mask_type, window=(-1, 0 if row.causal else -1))


def _rounded(values: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3, and its descale."""
    descale = values.abs().max().float() / torch.finfo(E4M3).max
    return (values.float() / descale).to(E4M3), descale


OURS: dict[str, Callable[[Case], Entry]] = {"e4m3": e4m3, "fp8": quantizing}
PEERS: dict[str, Callable[[Case], Entry]] = {"cudnn-fp8": cudnn_fp8}
