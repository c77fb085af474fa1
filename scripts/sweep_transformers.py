"""Runs every model type of transformers that can be built tiny, under eager, sdpa and te_attn.

Each result is appended to a file of JSON lines. A type that is already there is not run again.
The exit status is 1 if a model differs from eager by more than sdpa does, or crashes.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import inspect
import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from te_attn.integrations.transformers import register

MOST_PARAMETERS = 16_000_000
ROUNDING = 1e-4  # of float32, relative to the output's norm
TOKENS, PADDING = 12, 4

# The largest value for each setting, under the names that models give it.
_CEILINGS = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers num_attention_heads num_key_value_heads num_heads "
    "n_head n_heads encoder_attention_heads decoder_attention_heads attention_heads num_kv_heads "
    "num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads "
    "num_experts_per_token attn_layer_period",
    1: "n_group topk_group first_k_dense_replace attn_layer_offset",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    5: "sliding_window attention_chunk_size",
    8: "index_topk",
    32: "head_dim d_kv kv_channels v_head_dim q_lora_rank kv_lora_rank projection_dim",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    64: "hidden_size d_model n_embd dim embed_dim embedding_size out_hidden_size intermediate_size "
    "d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner ffn_hidden_size moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp image_size "
    "emb_dim lru_width projector_hidden_size projection_size cross_attention_hidden_size",
    128: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size entity_vocab_size",
    4096: "max_position_embeddings",
}
CEILINGS = {name: most for most, names in _CEILINGS.items() for name in names.split()}
UNSET = {"head_dim", "num_key_value_heads", "vocab_size", "n_routed_experts", "num_experts_per_tok"}

Call = Callable[[Any], list[Tensor]]


def has_three_positions(config: Any, rope: dict[str, Any]) -> bool:
    return "mrope_section" in {*rope, *getattr(config, "ignore_keys_at_rope_validation", ())}


def shrink(config: Any) -> None:
    layers = vars(config).get("num_hidden_layers")
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif type(value) is int and name in CEILINGS:
            setattr(config, name, min(value, CEILINGS[name]))
        elif (
            type(value) is int
            and name in ("pad_token_id", "padding_idx", "pad_index")
            and value > 1
        ):
            setattr(config, name, 0)
        elif isinstance(value, list) and len(value) == layers:  # keep two kinds of layer
            setattr(config, name, [value[0], next((x for x in value if x != value[0]), value[-1])])
        elif value is None and name in UNSET:
            setattr(config, name, CEILINGS[name])
        elif name == "rope_parameters" and value and has_three_positions(config, value):
            pairs = int(16 * value.get("partial_rotary_factor", 1))
            value["mrope_section"] = [pairs - pairs // 4 * 2, pairs // 4, pairs // 4]
    settings = vars(config)
    if "qk_nope_head_dim" in settings:
        settings["qk_head_dim"] = settings["qk_nope_head_dim"] + settings["qk_rope_head_dim"]
        if "head_dim" in settings:
            settings["head_dim"] = settings["qk_rope_head_dim"]


def build(config: Any, implementation: str) -> Any:
    torch.manual_seed(0)
    settings = {"attn_implementation": implementation, "dtype": torch.float32}
    model = transformers.AutoModel.from_config(copy.deepcopy(config), **settings)
    for parameter in model.parameters():  # a gate that starts at zero would hide the attention
        if parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model.eval()


def calls(model: Any) -> Iterator[Call]:
    """Guesses from the arguments' names. A guess that eager rejects is dropped."""
    config, names = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    text = {"input_ids": torch.randint(3, 60, (2, TOKENS))} if "input_ids" in names else {}
    others = {}
    if "decoder_input_ids" in names:
        others["decoder_input_ids"] = torch.randint(3, 60, (2, 7))
    if "input_values" in names:
        others["input_values"] = torch.randn(2, 3200)
    choices = [others]
    if "input_features" in names:
        audio = getattr(config, "encoder_config", None) or config
        frames = 2 * getattr(audio, "max_source_positions", 32)
        features = torch.randn(2, getattr(audio, "num_mel_bins", 80), frames)
        choices += [{**others, "input_features": each} for each in (features, features.mT)]
    if "pixel_values" in names:
        side = getattr(vision, "image_size", 64)
        side = side if isinstance(side, int) else 64
        choices.append({**others, "pixel_values": torch.randn(2, 3, side, side)})

    real = torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - PADDING]])
    if config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        real = real.flip(1)
    for extra in choices:
        yield call_of("", {**text, **extra})
        if text:
            yield call_of("", {**text, **extra, "attention_mask": real.long()}, real)
    for path, module in model.named_modules():
        if isinstance(module, transformers.PreTrainedModel):
            yield from (call_of(path, inputs) for inputs in packed_images(module))


def packed_images(tower: Any) -> Iterator[dict[str, Tensor]]:
    """Two images of unequal sizes, in each of the layouts that towers take."""
    names = list(inspect.signature(tower.forward).parameters)
    patch = getattr(tower.config, "patch_size", 14)
    patch = patch if isinstance(patch, int) else 14
    if "grid_thw" in names:
        sizes = {"grid_thw": torch.tensor([[1, 12, 12], [1, 4, 4]])}
        if "merge_sizes" in names:
            sizes["merge_sizes"] = torch.tensor([2, 2])
        flat = [(160, 3 * frames * patch * patch) for frames in (1, 2)]
        for shape in (*flat, (160, 3, patch, patch), (1, 160, 3, patch, patch)):
            yield {names[0]: torch.randn(shape), **sizes}
    elif "target_sizes" in names:
        row = torch.randn(1, 3, patch, 160 * patch)
        yield {names[0]: row, "target_sizes": torch.tensor([[12, 12], [4, 4]])}


def call_of(path: str, inputs: dict[str, Tensor], real: Tensor | None = None) -> Call:
    def call(model: Any) -> list[Tensor]:
        torch.manual_seed(0)
        result = model.get_submodule(path)(**inputs)
        values = result.values() if isinstance(result, dict) else [result]
        tensors = [x for x in values if isinstance(x, Tensor) and x.is_floating_point()]
        if real is None:
            return tensors
        # Other outputs may be pooled from padding, so they count only if no token's own is there.
        return [x[real] for x in tensors if x.shape[:2] == real.shape] or tensors

    return call


def distance(actual: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(actual, expected, strict=True)
    errors = torch.stack([(a - e).norm() / e.norm().clamp(min=1e-30) for a, e in pairs])
    return float(errors.nan_to_num(nan=torch.inf).max())


def eager_results(model_type: str) -> tuple[Any, list[tuple[Call, list[Tensor]]]]:
    config = transformers.AutoConfig.for_model(model_type)
    shrink(config)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(copy.deepcopy(config))
    if sum(parameter.numel() for parameter in model.parameters()) > MOST_PARAMETERS:
        raise ValueError("it stays large")
    model, results, rejection = build(config, "eager"), [], None
    for call in calls(model):
        try:
            expected = call(model)
        except Exception as error:
            rejection = error
            continue
        if expected and all(tensor.isfinite().all() for tensor in expected):
            results.append((call, expected))
    if not results:
        raise rejection or ValueError("it gives no finite tensor")
    return config, results


def judge(model_type: str, attended: list[str]) -> dict[str, Any]:
    try:
        config, results = eager_results(model_type)
    except Exception as error:
        return {"verdict": "cannot be run tiny", "reason": repr(error)[:200]}
    attended.clear()
    try:
        model = build(config, "te_attn")
        ours = [distance(call(model), expected) for call, expected in results]
    except Exception as error:
        is_plain = isinstance(error, ValueError | NotImplementedError) and "te_attn" in str(error)
        return {"verdict": "refuses" if is_plain else "crashes", "reason": repr(error)[:300]}
    record = {"te_attn": max(ours), "calls": len(results), "names": sorted(set(attended))}
    if max(ours) <= ROUNDING:
        return {"verdict": "matches eager" if attended else "keeps its own layers", **record}
    with contextlib.suppress(Exception):  # not every model has sdpa
        model = build(config, "sdpa")
        sdpa = [distance(call(model), expected) for call, expected in results]
        record["sdpa"] = max(sdpa)
        if all(a <= 1.01 * b + ROUNDING for a, b in zip(ours, sdpa, strict=True)):
            return {"verdict": "differs as sdpa does", **record}
    return {"verdict": "differs", **record}


def watch_attention() -> list[str]:
    """The names under which te_attn is called, from now on."""
    attended: list[str] = []
    functions = transformers.AttentionInterface()

    def watch(name: str, attend: Any) -> None:
        def watched(*args: Any, **kwargs: Any) -> Any:
            attended.append(name)
            return attend(*args, **kwargs)

        functions.register(name, watched)

    for name in [name for name in functions if name.startswith("te_attn")]:
        watch(name, functions[name])
    return attended


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file to append to")
    parser.add_argument("--types", nargs="+", help="run these, even if they are in the file")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_grad_enabled(False)
    register()
    attended = watch_attention()

    arguments.results.touch()
    lines = arguments.results.read_text().splitlines()
    records = {record["type"]: record for record in map(json.loads, lines)}
    remaining = [name for name in modeling_auto.MODEL_MAPPING_NAMES if name not in records]
    for model_type in arguments.types or remaining:
        records[model_type] = {"type": model_type, **judge(model_type, attended)}
        with arguments.results.open("a") as file:
            print(json.dumps(records[model_type]), file=file)

    by_verdict = defaultdict(list)
    for model_type, record in records.items():
        by_verdict[record["verdict"]].append(model_type)
    print("transformers", transformers.__version__)
    for verdict, types in sorted(by_verdict.items(), key=lambda item: -len(item[1])):
        print(f"{len(types):4} {verdict}", *(types if len(types) < 30 else ()))
    return int("differs" in by_verdict or "crashes" in by_verdict)


if __name__ == "__main__":
    sys.exit(main())
