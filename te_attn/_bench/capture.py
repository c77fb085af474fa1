"""What each attention layer of a pretrained language model gets in one step of training."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn._bench.activations import english_text

_FORMAT = 1


class Layer(NamedTuple):
    """One causal call. Its tensors are bfloat16 [1, heads, tokens, d]."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    scale: float


class Capture(NamedTuple):
    model: str
    layers: list[Layer]

    def save(self, path: Path) -> None:
        layers = [tuple(layer) for layer in self.layers]
        with path.open("wb") as file:
            torch.save({"format": _FORMAT, "model": self.model, "layers": layers}, file)

    @classmethod
    def load(cls, path: Path) -> Capture:
        with path.open("rb") as file:
            try:
                saved = torch.load(file, weights_only=True)
                if saved["format"] == _FORMAT:
                    return cls(saved["model"], [Layer(*layer) for layer in saved["layers"]])
            except Exception as error:  # torch.load has no exception of its own
                raise ValueError(f"{path} is damaged, or was not written by --save") from error
        raise ValueError(f"{path} was written by another version of te_attn; capture it again")


def file_name(model: str) -> str:
    return f"{Path(model).resolve().name}.pt"


def capture(name: str, tokens: int) -> Capture:
    """Runs the model in float32 on the CPU, with the loss of predicting English text."""
    try:
        import transformers
    except ImportError as error:
        raise ValueError(f"loading {name} needs transformers: pip install transformers") from error
    calls: list[tuple[Tensor, Tensor, Tensor, Tensor, float]] = []

    def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **settings: Any) -> Any:
        _require_plain_attention(name, tokens, settings)
        scale = settings.get("scaling") or q.size(3) ** -0.5
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, enable_gqa=True
        )
        calls.append((q, k, v, out, scale))
        return out.transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("te_attn_record", attend)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="te_attn_record", dtype=torch.float32
    )
    text = english_text()
    ids = tokenizer(text, truncation=True, max_length=tokens, return_tensors="pt").input_ids
    most = min(ids.size(1), getattr(model.config, "max_position_embeddings", tokens))
    if tokens > most:
        raise ValueError(f"{name} can read at most {most} tokens of the text, not {tokens}")
    with torch.enable_grad():
        logits = model(ids, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:])
    if not calls:
        raise ValueError(f"{name} does not use transformers' attention interface")
    douts = torch.autograd.grad(loss, [out for *_, out, _ in calls])
    layers = [
        Layer(_stored(q), _stored(k), _stored(v), _stored(dout), scale)
        for (q, k, v, _, scale), dout in zip(calls, douts, strict=True)
    ]
    return Capture(name, layers)


def _require_plain_attention(name: str, tokens: int, settings: dict[str, Any]) -> None:
    uses = {
        "a softcap": settings.get("softcap"),
        "sinks": settings.get("s_aux") is not None,
        "a window shorter than the text": (settings.get("sliding_window") or math.inf) < tokens,
    }
    for feature, is_used in uses.items():
        if is_used:
            raise ValueError(f"{name} has {feature}; only plain causal attention is compared")


def _stored(tensor: Tensor) -> Tensor:
    return tensor.detach().bfloat16().contiguous()
