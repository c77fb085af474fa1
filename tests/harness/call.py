"""A case as the arguments of `te_attn.attention`."""

import sys

import torch

import te_attn
from harness.layouts import Side, pack, unpack
from harness.paging import through_pages


class Call:
    """Calling it runs both passes, and gives results named and shaped as the reference's."""

    def __init__(self, case, data):
        self.case, self.data = case, data
        self.queries = Side(case, data.real_q, case.lengths_q)
        self.keys = Side(case, data.real_kv, case.lengths_kv)
        stored = self.queries.store(data.q), self.keys.store(data.k), self.keys.store(data.v)
        self.leaves, self.arguments, self.keywords = pack(case, *stored)
        self.parameters = {}  # trainable tensors besides q, k and v
        self.keywords |= self._visibility_keywords(data) | self._score_keywords(data)
        self.upstream = {"out": self.queries.store(data.dout).flatten(-2)}
        if case.lse:
            self.upstream["lse"] = self.queries.store_statistic(data.dlse)

    def __call__(self, attention=te_attn.attention):
        return self.densify(self.raw(attention))

    def raw(self, attention=te_attn.attention):
        """The results in the case's own layout."""
        case = self.case
        if case.page_size:
            attention = through_pages(case, self.data, self.queries)
        torch.manual_seed(case.seed)
        returned = attention(*self.arguments, **self.keywords)
        names = ["out"] + ["lse"] * case.lse + ["max_logit"] * case.max_logit
        results = dict(zip(names, returned if len(names) > 1 else [returned], strict=True))
        if case.train:
            gradients = torch.autograd.grad(
                [results[name] for name in self.upstream],
                [*self.leaves, *self.parameters.values()],
                list(self.upstream.values()),
            )
            count = len(self.leaves)
            gradients = [*unpack(case, list(gradients[:count])), *gradients[count:]]
            results.update(zip(["dq", "dk", "dv", *self.parameters], gradients, strict=True))
        return {name: tensor.detach() for name, tensor in results.items()}

    def spoil(self):
        """Fills the inputs with NaN, so that a later call which still reads them cannot pass."""
        for tensor in (*self.leaves, *self.upstream.values()):
            tensor.detach().fill_(torch.nan)

    def densify(self, results):
        case = self.case
        assert results["out"].dtype == case.torch_dtype
        results = {**results, "out": results["out"].unflatten(-1, (case.heads, case.head_v))}
        loaders = {
            "out": self.queries.load,
            "lse": self.queries.load_statistic,
            "dq": self.queries.load,
            "dk": self.keys.load,
            "dv": self.keys.load,
        }
        return {name: loaders[name](t) if name in loaders else t for name, t in results.items()}

    def _visibility_keywords(self, data):
        case = self.case
        keywords = {
            "qkv_format": case.format,
            "attn_mask_type": case.mask_type,
            "window_size": case.window and [sys.maxsize if n is None else n for n in case.window],
            "bottom_right_diagonal": case.bottom_right,
            "attention_type": "self" if data.real_q is data.real_kv else "cross",
        }
        if data.hidden is not None:
            mask = te_attn.prepare_mask(data.hidden) if case.prepared else data.hidden
            keywords["attention_mask"] = mask
        if case.is_padded and case.padding == "cu_seqlens":
            for suffix, side, rows in (
                ("q", self.queries, case.seq_q),
                ("kv", self.keys, case.seq_kv),
            ):
                keywords[f"cu_seqlens_{suffix}"] = side.cu_seqlens
                if case.gap:
                    keywords[f"cu_seqlens_{suffix}_padded"] = side.starts
                if case.format == "thd" and case.max_seqlen:
                    keywords[f"max_seqlen_{suffix}"] = rows
        elif case.is_padded:
            masks = tuple(~real[:, None, None] for real in (data.real_q, data.real_kv))
            if min(case.lengths_q, default=0) == case.seq_q:
                masks = (None, masks[1])
            keywords["attention_mask"] = masks[1] if data.real_q is data.real_kv else masks
        return keywords

    def _score_keywords(self, data):
        case = self.case
        bias, sink = data.bias, data.sink
        if bias is not None and case.train and case.bias_grad:
            bias = self.parameters["dbias"] = bias.detach().requires_grad_()
        if sink is not None and case.train:
            sink = self.parameters["dsink"] = sink.detach().requires_grad_()
        if case.softmax_type == "off-by-one":
            sink = torch.zeros(case.heads, device=data.q.device)
        return {
            "softmax_scale": case.scale,
            "softcap": case.softcap or None,
            "core_attention_bias_type": case.bias_type,
            "core_attention_bias": bias,
            "alibi_slopes": data.slopes,
            "softmax_offset": sink,
            "attention_dropout": case.dropout,
            "return_lse": case.lse,
            "return_max_logit": case.max_logit,
        }
