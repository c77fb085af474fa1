"""The `precision` command."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from te_attn._bench import precision
from te_attn._bench.capture import Capture, capture, file_name
from te_attn._bench.entry import UnsupportedError
from te_attn._bench.report import format_table
from te_attn._cli import shape, targets

_MODELS = ("EleutherAI/pythia-14m", "distilbert/distilgpt2")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="*",
        metavar="MODEL",
        default=_MODELS,
        help="a causal language model's name or folder, or a .pt file from --save; "
        f"default: {' '.join(_MODELS)}",
    )
    add("--tokens", type=shape.positive, default=512, help="that a model reads (default: 512)")
    add("--save", type=Path, metavar="FOLDER", help="keep the activations, for an offline machine")
    add("--device", choices=("cuda", "cpu"), help="default: the GPU, if there is one")
    add("--markdown", action="store_true", help="print the tables as Markdown")


def run(arguments: argparse.Namespace) -> int:
    device = targets.choose_device(arguments)
    if arguments.tokens < 3:  # the first query has one key, and the last no loss
        raise ValueError(f"--tokens must be at least 3, got {arguments.tokens}")
    if arguments.save:
        if len({file_name(model) for model in arguments.models}) < len(arguments.models):
            raise ValueError("two of the models have the same name; give each its own --save")
        arguments.save.mkdir(parents=True, exist_ok=True)
    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    print(f"Errors against float64 in bfloat16 on {where}, as median / worst head.")
    for model in arguments.models:
        is_saved = model.endswith(".pt")
        captured = Capture.load(Path(model)) if is_saved else capture(model, arguments.tokens)
        if arguments.save and not is_saved:
            captured.save(arguments.save / file_name(model))
        print(f"\n{_report(captured, device, arguments.markdown)}", flush=True)
    return 0


def _report(captured: Capture, device: torch.device, markdown: bool) -> str:
    layers = captured.layers
    heads, tokens = sum(layer.q.size(1) for layer in layers), layers[0].q.size(2)
    exact = precision.exact_results(layers, device)
    lines, refusals = [["", *precision.RESULTS]], []
    for name, attend in precision.contestants(device).items():
        try:
            errors = precision.head_errors(attend, layers, exact).values()
        except UnsupportedError as error:
            refusals.append(f"{name} refused: {error}")
        else:
            lines.append([name, *(f"{x.median():.2%} / {x.max():.2%}" for x in errors)])
    title = f"{captured.model}: {heads} heads, {tokens} tokens"
    return "\n\n".join([title, format_table(lines, markdown), *refusals])
