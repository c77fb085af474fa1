"""Times whole models on te_attn against the same models on torch's SDPA.

The weights are random, so nothing is downloaded. The times include the host's.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from te_attn._torch.timing import synchronize
from te_attn.integrations import sdpa

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32


class Steps(NamedTuple):
    """The same work, done each way. Each returns a tensor, and the two are compared."""

    sdpa: Callable[[], Tensor]
    te_attn: Callable[[], Tensor]
    setup: Callable[[], Any] = nullcontext  # for te_attn's step: what a program enters only once

    def run(self, index: int) -> tuple[Tensor, float]:
        """The result of SDPA's step or of ours, and its milliseconds."""
        with self.setup() if index else nullcontext():
            synchronize(DEVICE)
            start = time.perf_counter()
            result = (self.te_attn if index else self.sdpa)()
            synchronize(DEVICE)
            return result, 1e3 * (time.perf_counter() - start)


class DiTBlock(nn.Module):
    """Attention beside an MLP, as in Flux's single-stream blocks, without the rotary embedding."""

    def __init__(self, heads: int, head_size: int) -> None:
        super().__init__()
        width = heads * head_size
        self.heads = heads
        self.qkv = nn.ModuleList(nn.Linear(width, width) for _ in "qkv")
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 3 * width))
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.q_norm, self.k_norm = nn.RMSNorm(head_size), nn.RMSNorm(head_size)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"))
        self.projection = nn.Linear(5 * width, width)

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate = self.modulation(condition).chunk(3, -1)
        normed = self.norm(hidden) * (1 + scale) + shift
        q, k, v = (linear(normed).unflatten(-1, (self.heads, -1)) for linear in self.qkv)
        heads_first = (x.transpose(1, 2) for x in (self.q_norm(q), self.k_norm(k), v))
        context = functional.scaled_dot_product_attention(*heads_first).transpose(1, 2).flatten(2)
        return hidden + gate * self.projection(torch.cat([context, self.mlp(normed)], -1))


def flux_block(tiny: bool, train: bool) -> Steps:
    """A 1024 × 1024 image and 512 tokens of text."""
    tokens, heads, head_size = (48, 2, 16) if tiny else (4608, 24, 128)
    with DEVICE:
        block = DiTBlock(heads, head_size).to(DTYPE)
        hidden, condition = (torch.randn(1, n, heads * head_size, dtype=DTYPE) for n in (tokens, 1))

    @torch.set_grad_enabled(train)
    def step() -> Tensor:
        out = block(hidden, condition)
        return torch.autograd.grad(out, list(block.parameters()), hidden)[0] if train else out

    return Steps(step, step, sdpa.patch)


def both_ways(model: Any, step: Callable[[Any], Tensor]) -> Steps:
    """For a model of transformers."""
    from te_attn.integrations.transformers import register

    register()
    model.to(DTYPE).set_attn_implementation("sdpa")
    ours = copy.deepcopy(model)
    ours.set_attn_implementation("te_attn")
    return Steps(partial(step, model), partial(step, ours))


def qwen_vision_tower(tiny: bool) -> Steps:
    """Qwen2.5-VL-7B's, on a 1008 × 1008 image. All but four of its 32 layers attend in windows."""
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    side, depth, width, heads = (12, 2, 32, 2) if tiny else (72, 32, 1280, 16)
    config = qwen.Qwen2_5_VLVisionConfig(
        depth=depth, hidden_size=width, num_heads=heads, intermediate_size=64 if tiny else 3420
    )
    with DEVICE:
        tower = qwen.Qwen2_5_VisionTransformerPretrainedModel(config).eval()
        patches = torch.randn(side * side, 3 * 2 * 14 * 14, dtype=DTYPE)
        grid = torch.tensor([[1, side, side]])
    return both_ways(tower, torch.no_grad()(lambda model: model(patches, grid).pooler_output))


def llama(layers: int, heads: int, kv_heads: int, head_size: int, mlp: int, vocabulary: int) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=heads * head_size,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=mlp,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        eos_token_id=None,
    )
    with DEVICE:
        return LlamaForCausalLM(config)


def packed_llama(tiny: bool) -> Steps:
    """Forward and backward on 8,192 tokens of nine documents: Llama 3.2 1B, with 32,000 words."""
    model = llama(2, 4, 2, 16, 64, 96) if tiny else llama(16, 32, 8, 64, 8192, 32000)
    lengths = [9, 20, 3] if tiny else [1900, 250, 1300, 700, 90, 2048, 420, 1100, 384]
    with DEVICE:
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        tokens = torch.randint(model.config.vocab_size, positions.shape)

    def step(model: Any) -> Tensor:
        loss = model(tokens, position_ids=positions, labels=tokens, use_cache=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))[1]

    return both_ways(model.train(), step)


def generate(tiny: bool) -> Steps:
    """Uncompiled, 16 tokens after a prompt of 128, in a model of the shape of SmolLM2-135M."""
    model = llama(2, 4, 2, 16, 64, 96) if tiny else llama(30, 9, 3, 64, 1536, 49152)
    prompt = torch.randint(model.config.vocab_size, (1, 128), device=DEVICE)
    settings = {"max_new_tokens": 16, "output_logits": True, "return_dict_in_generate": True}

    def step(model: Any) -> Tensor:
        result = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
        return result.logits[0]  # after a near tie, later tokens may differ

    return both_ways(model.eval(), step)


# Each builder takes whether to be tiny, and imports the libraries that it needs.
MODELS: dict[str, Callable[[bool], Steps]] = {
    "flux-block": partial(flux_block, train=False),
    "flux-block-train": partial(flux_block, train=True),
    "qwen-vision-tower": qwen_vision_tower,
    "packed-llama-train": packed_llama,
    "generate": generate,
}


def compare(steps: Steps, seconds: float) -> str:
    """A GPU at its power limit changes speed, so the two take turns to go first."""
    expected, actual = (steps.run(index)[0].double() for index in (0, 1))  # this also warms up
    difference = (actual - expected).norm() / expected.norm()
    times: tuple[list[float], ...] = [], []
    deadline = time.perf_counter() + seconds
    while not times[0] or time.perf_counter() < deadline:
        for index in (0, 1, 1, 0):
            times[index].append(steps.run(index)[1])
    theirs, ours = map(statistics.median, times)
    return f"{theirs:.2f} | {ours:.2f} | {theirs / ours:.3f} | {difference:.1e} | {len(times[0])}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=1.0, help="spent timing each model")
    parser.add_argument("--tiny", action="store_true", help="only to see that the models run")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU", torch.__version__)
    print("| Model | SDPA, ms | te_attn, ms | Speed-up | Relative difference | Steps timed |")
    print("|---|---|---|---|---|---|")
    for name in arguments.models:
        torch.manual_seed(0)
        row = compare(MODELS[name](arguments.tiny), arguments.seconds)
        print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
