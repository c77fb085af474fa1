"""Traces a `score_fn`, or Transformer Engine's callbacks, at every call.

So a function that reads a new tensor or number is never mistaken for its old self.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from te_attn._torch.score import replay
from te_attn._torch.score.cudnn_graph import run_callback
from te_attn._torch.score.values import Tape, TupleIndexing, Value

ScoreFn = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Any]


def add_score_fn(
    scalars: dict[str, Any], tensors: dict[str, Any], score_fn: Any, first_head: int = 0
) -> None:
    """Adds the function to a call's arguments. It counts heads from `first_head`."""
    if not callable(score_fn):
        raise TypeError(f"score_fn is {score_fn!r}; expected a function, or None")
    tape = _new_tape(tensors, first_head)
    _add(scalars, tensors, tape, _call(score_fn, tape.score, *tape.positions))


def trace_mask_mod(mask_mod: Any, device: torch.device) -> tuple[str, list[Tensor]]:
    """As a score function that gives 1 where it shows a key, and the tensors that it reads."""
    tape = Tape(device)
    shown = tape.number_of(tape("to_float32", _call(mask_mod, *tape.positions)))
    return replay.as_text(*tape.described(), shown), tape.tensors


def _call(function: Any, *values: Value) -> Any:
    with TupleIndexing() if torch.compiler.is_dynamo_compiling() else nullcontext():
        return function(*values)


def add_score_mod(
    scalars: dict[str, Any],
    tensors: dict[str, Any],
    first_head: int,
    forward: Any,
    forward_tensors: Any,
    bprop: Any,
    bprop_tensors: Any,
) -> None:
    """The same for `score_mod`, `score_mod_bprop` and their tensors."""
    if bprop_tensors and not bprop:
        raise ValueError("score_mod_bprop_tensors is set; expected None without score_mod_bprop")
    if not forward:
        name = "score_mod_bprop" if bprop else "score_mod_tensors"
        raise ValueError(f"{name} is set; expected None without score_mod")
    tape = _new_tape(tensors, first_head)
    results = [run_callback("score_mod", forward, tape.score, forward_tensors)]
    if bprop:
        results.append(run_callback("score_mod_bprop", bprop, tape.gradient, bprop_tensors))
    _add(scalars, tensors, tape, *results)
    scalars["captured_broadcast"] = True


def _new_tape(tensors: dict[str, Any], first_head: int) -> Tape:
    q = tensors["qkv_layer"] if tensors["query_layer"] is None else tensors["query_layer"]
    tape = Tape(q.device if isinstance(q, Tensor) else torch.device("cpu"))
    if first_head:
        tape.positions[1] = tape("sub", tape.positions[1], first_head)
    return tape


def _add(scalars: dict[str, Any], tensors: dict[str, Any], tape: Tape, *results: Any) -> None:
    if not isinstance(results[0], (Value, Tensor, int, float)):
        kind = "None" if results[0] is None else f"a {type(results[0]).__name__}"
        raise TypeError(f"the score function returns {kind}; expected one number for each score")
    numbers = [tape.number_of(result) for result in results]
    scalars["score_function"] = replay.as_text(*tape.described(), *numbers)
    tensors["captured"] = tape.tensors
