"""The operations of a score function, with their C++ and their partial derivatives.

Each has the name and meaning of torch's function, but for `trunc_divide`, which is `div` with that
rounding mode, and the casts `to_<dtype>`. C++ names that are not CUDA's are defined in
csrc/flash/tile/score_math.cuh.
"""

from __future__ import annotations

from typing import NamedTuple


class Operation(NamedTuple):
    """In the C++, {0}, {1} and {2} are the operands, and {y} is the result."""

    arity: int
    # What the operands are promoted to: "float32", "bool", or their widest type, which "number"
    # makes at least int32, "bits" keeps from being float32, and "any" leaves alone.
    takes: str
    cpp: str
    partials: tuple[str, ...] = ()  # by each operand; empty where there is no gradient
    gives: str = ""  # the result's type, if it is not the operands'
    # The hardware's approximation, good to 1e-5 or better. It serves unless an integer or a branch
    # depends on it.
    fast_cpp: str = ""
    jumps: bool = False  # a float's last bit can change the result by much


def _smooth(cpp: str, derivative: str, fast_cpp: str = "") -> Operation:
    return Operation(1, "float32", cpp, (derivative,), fast_cpp=fast_cpp)


def _stepwise(arity: int, cpp: str, *partials: str) -> Operation:
    return Operation(arity, "number", cpp, partials, jumps=True)


def _comparison(symbol: str) -> Operation:
    return Operation(2, "any", f"{{0}} {symbol} {{1}}", gives="bool")


def _extreme(name: str, wins: str, share_of_tie: str) -> Operation:
    first = f"{{0}} == {{1}} ? {share_of_tie} : float({{0}} {wins} {{1}})"
    return Operation(2, "number", f"{name}({{0}}, {{1}})", (first, f"1 - ({first})"))


OPERATIONS: dict[str, Operation] = {
    "add": Operation(2, "number", "sum({0}, {1})", ("1", "1")),
    "sub": Operation(2, "number", "difference({0}, {1})", ("1", "-1")),
    "mul": Operation(2, "number", "unfused_product({0}, {1})", ("{1}", "{0}"), "", "{0} * {1}"),
    "div": Operation(
        2,
        "float32",
        "{0} / {1}",
        ("fast_reciprocal({1})", "-{y} * fast_reciprocal({1})"),
        fast_cpp="{0} * fast_reciprocal({1})",
    ),
    "floor_divide": _stepwise(2, "floor_divide({0}, {1})"),
    "trunc_divide": _stepwise(2, "trunc_divide({0}, {1})"),
    "remainder": _stepwise(2, "floor_remainder({0}, {1})", "1", "-floor_divide({0}, {1})"),
    "fmod": _stepwise(2, "trunc_remainder({0}, {1})", "1", "-trunc_divide({0}, {1})"),
    "pow": Operation(
        2,
        "number",
        "power({0}, {1})",
        (
            "{1} == 0 ? 0 : {1} * fast_power({0}, {1} - 1)",
            "{0} == 0 && {1} >= 0 ? 0 : {y} * __logf({0})",
        ),
        fast_cpp="fast_power({0}, {1})",
    ),
    "minimum": _extreme("minimum", "<", "0.5f"),
    "maximum": _extreme("maximum", ">", "0.5f"),
    "clamp_max": _extreme("minimum", "<", "1.f"),
    "clamp_min": _extreme("maximum", ">", "1.f"),
    "neg": Operation(1, "number", "negation({0})", ("-1",)),
    "abs": Operation(1, "number", "magnitude({0})", ("sign_of({0})",)),
    "sign": _stepwise(1, "sign_of({0})"),
    "relu": Operation(1, "number", "maximum({0}, {{}})", ("float({0} > 0)",)),
    "floor": _stepwise(1, "round_down({0})"),
    "ceil": _stepwise(1, "negation(round_down(negation({0})))"),
    "trunc": _stepwise(1, "round_to_zero({0})"),
    "round": _stepwise(1, "round_to_even({0})"),
    "reciprocal": _smooth("1 / {0}", "-{y} * {y}", "fast_reciprocal({0})"),
    "sqrt": _smooth("sqrtf({0})", "0.5f * fast_reciprocal({y})", "fast_sqrt({0})"),
    "rsqrt": _smooth("1 / sqrtf({0})", "-0.5f * {y} * {y} * {y}", "rsqrtf({0})"),
    "exp": _smooth("expf({0})", "{y}", "__expf({0})"),
    "exp2": _smooth("exp2f({0})", "kLn2 * {y}"),
    "expm1": _smooth("expm1f({0})", "{y} + 1"),
    "log": _smooth("logf({0})", "fast_reciprocal({0})", "__logf({0})"),
    "log2": _smooth("log2f({0})", "kLog2E * fast_reciprocal({0})", "__log2f({0})"),
    "log10": _smooth("log10f({0})", "0.4342944819f * fast_reciprocal({0})", "__log10f({0})"),
    "log1p": _smooth("log1pf({0})", "fast_reciprocal({0} + 1)"),
    "sin": _smooth("__sinf(nearest_angle({0}))", "__cosf(nearest_angle({0}))"),
    "cos": _smooth("__cosf(nearest_angle({0}))", "-__sinf(nearest_angle({0}))"),
    "atan": _smooth("atanf({0})", "fast_reciprocal(fmaf({0}, {0}, 1))"),
    "tanh": _smooth("tanhf({0})", "fmaf(-{y}, {y}, 1)", "fast_tanh({0})"),
    "sigmoid": _smooth(
        "1 / (1 + expf(-{0}))", "fmaf(-{y}, {y}, {y})", "fast_reciprocal(1 + __expf(-{0}))"
    ),
    "erf": _smooth("erff({0})", "1.1283791671f * expf(-{0} * {0})"),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "gt": _comparison(">"),
    "ge": _comparison(">="),
    "logical_not": Operation(1, "bool", "!{0}"),
    "logical_and": Operation(2, "bool", "{0} & {1}"),
    "logical_or": Operation(2, "bool", "{0} | {1}"),
    "logical_xor": Operation(2, "bool", "{0} != {1}"),
    "bitwise_not": Operation(1, "bits", "complement({0})"),
    "bitwise_and": Operation(2, "bits", "{0} & {1}"),
    "bitwise_or": Operation(2, "bits", "{0} | {1}"),
    "bitwise_xor": Operation(2, "bits", "{0} ^ {1}"),
    "bitwise_left_shift": Operation(2, "bits", "shift_left({0}, {1})"),
    "bitwise_right_shift": Operation(2, "bits", "shift_right({0}, {1})"),
    # Its first operand is a bool, whatever the other two are.
    "where": Operation(3, "any", "{0} ? {1} : {2}", ("", "float({0})", "float(!{0})")),
    "detach": Operation(1, "any", "{0}"),
    "to_bool": Operation(1, "any", "{0} != 0", gives="bool"),
    "to_int32": Operation(1, "any", "int32_t({0})", gives="int32"),
    "to_int64": Operation(1, "any", "int64_t({0})", gives="int64"),
    "to_float32": Operation(1, "any", "float({0})", gives="float32"),
    # These round a value, which then stays a float32.
    "to_float16": _smooth("rounded_to<__half>({0})", "1"),
    "to_bfloat16": _smooth("rounded_to<__nv_bfloat16>({0})", "1"),
}
