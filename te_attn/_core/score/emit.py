"""Writes a program as the C++ that csrc/flash/tile/score_function.cuh expects."""

from __future__ import annotations

import ctypes
from functools import lru_cache
from typing import NamedTuple

from te_attn._core.score.analysis import Analysis
from te_attn._core.score.operations import OPERATIONS
from te_attn._core.score.program import POSITIONS, Program, ScoreFunction

_CPP_TYPES = {
    "bool": "bool",
    **{name: f"{name}_t" for name in ("uint8", "int8", "int16", "int32", "int64")},
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
}
_INDEXED_BY = {
    (): "kKey",
    ("kv_index",): "kKey",
    ("q_index",): "kQuery",
    ("distance",): "kDistance",
}
_SOURCE = """\
#define TE_ATTN_SCORE_FUNCTION
#include "flash/tile/score_function.cuh"

namespace te_attn::flash {{

struct TracedFunction {{
  static constexpr Slope kSlope = Slope::{slope};
  static constexpr bool kHasOwnGradient = {has_own_gradient}, kIsExact = {exact};
  // The loads that have a gradient. One that is only added has the value's own.
  static constexpr int kLoads = {loads};
  static constexpr int kSlots[kLoads + 1] = {{{slots}}};
  static constexpr IndexedBy kIndexedBy[kLoads + 1] = {{{indexed_by}}};
  static constexpr bool kIsAdded[kLoads + 1] = {{{is_added}}};

  TE_DEVICE static Evaluation<kLoads> evaluate(const ScoreArguments& arguments, float score,
                                               const ScorePosition& at, float gradient) {{
    {statements}
    return {{v{result}, {score_gradient}, {{{load_gradients}}}, {{{load_places}}}}};
  }}
}};

}}  // namespace te_attn::flash
"""


class _Gradient(NamedTuple):
    """That of one step, given the result's."""

    cpp: str
    is_results: bool = False
    reads_score: bool = False


@lru_cache(maxsize=256)
def source_of(program: Program, exact: bool = False) -> str:
    """`exact` rules out the hardware's approximations, and fusing a product with a sum."""
    analysis = Analysis(program)
    if exact:
        analysis.exact.update(range(len(program.steps)))
    statements = [
        line for index in range(len(program.steps)) for line in _value(program, analysis, index)
    ]
    gradients = _differentiate(program, analysis)
    statements += [
        f"[[maybe_unused]] const float g{index} = {each.cpp};" for index, each in gradients.items()
    ]

    names = [step.operation for step in program.steps]
    loads = [index for index in gradients if names[index] == "load"]
    score = names.index("score") if "score" in names else -1
    if program.gradient is not None:
        slope, score_gradient = "kOfScore", f"v{program.gradient}"
    elif score in gradients:
        _, is_one, reads_score = gradients[score]
        slope = "kOne" if is_one else "kOfScore" if reads_score else "kOfPosition"
        score_gradient = f"g{score}"
    else:
        slope, score_gradient = "kOfPosition", "0"
    kinds = [_INDEXED_BY.get(tuple(analysis.reads[load]), "kAnything") for load in loads]
    return _SOURCE.format(
        slope=slope,
        has_own_gradient=int(program.gradient is not None),
        exact=int(exact),
        loads=len(loads),
        slots=", ".join(str(program.steps[load].slot) for load in loads),
        indexed_by=", ".join(f"IndexedBy::{kind}" for kind in kinds),
        is_added=", ".join(str(int(gradients[load].is_results)) for load in loads),
        statements="\n    ".join(statements),
        result=program.result,
        score_gradient=score_gradient,
        load_gradients=", ".join(f"g{load}" for load in loads),
        load_places=", ".join(f"element{load}.place()" for load in loads),
    )


def constant_words(function: ScoreFunction) -> list[int]:
    """The constants as `ScoreArguments` holds them."""
    return [
        ctypes.c_int32.from_buffer(ctypes.c_float(each)).value
        if isinstance(each, float)
        else ctypes.c_int64(each).value
        for each in function.constants
    ]


def _value(program: Program, analysis: Analysis, index: int) -> list[str]:
    name, kind, operands, slot = program.steps[index]
    cpp_type, inputs = _CPP_TYPES[kind], [f"v{operand}" for operand in operands]
    before = []
    if index in analysis.on_diagonal:
        multiple, terms = analysis.on_diagonal[index]
        cpp = f"product<{cpp_type}>({multiple}, at.distance)"
        for term, count in terms.items():
            cpp = f"sum({cpp}, product<{cpp_type}>({count}, v{term}))"
    elif name in OPERATIONS:
        operation = OPERATIONS[name]
        is_fast = operation.fast_cpp and index not in analysis.exact
        cpp = (operation.fast_cpp if is_fast else operation.cpp).format(*inputs)
    elif name == "load":
        arguments = ", ".join([f"arguments.captured[{slot}]", *inputs])
        before = [f"const CapturedElement element{index}({arguments});"]
        stored = _CPP_TYPES[program.captured[slot].dtype]
        cpp = f"{cpp_type}(element{index}.read<{stored}>())"
    elif name == "constant":
        cpp = f"constant<{cpp_type}>(arguments, {slot})"
    else:
        cpp = (
            f"at.{name}" if name in POSITIONS else {"score": "score", "gradient": "gradient"}[name]
        )
    return [*before, f"[[maybe_unused]] const {cpp_type} v{index} = {cpp};"]


def _differentiate(program: Program, analysis: Analysis) -> dict[int, _Gradient]:
    """The steps that the result has a derivative by, from the last to the first."""
    terms = {program.result: [_Gradient("gradient", is_results=True)]}
    gradients = {}
    for index in range(program.result, -1, -1):
        name, kind, operands, _ = program.steps[index]
        if index not in terms or kind != "float32":
            continue
        own = gradients[index] = _Gradient(
            " + ".join(term.cpp for term in terms[index]),
            len(terms[index]) == 1 and terms[index][0].is_results,
            any(term.reads_score for term in terms[index]),
        )
        partials = OPERATIONS[name].partials if name in OPERATIONS else ()
        for operand, partial in zip(operands, partials, strict=False):
            read = [step for at, step in enumerate(operands) if f"{{{at}}}" in partial]
            read += [index] * ("{y}" in partial)
            cpp = partial.format(*[f"v{each}" for each in operands], y=f"v{index}")
            term = _Gradient(
                f"g{index} * ({cpp})",
                own.is_results and partial == "1",
                own.reads_score or any("score" in analysis.reads[step] for step in read),
            )
            terms.setdefault(operand, []).append(term)
    return gradients
