"""What the compiler concludes about a score function. The GPU's tests check the values."""

import math
import re
import struct

import pytest

from te_attn._core.score.builder import Builder
from te_attn._core.score.emit import constant_words, source_of
from te_attn._core.score.program import ScoreFunction


def build(expression):
    """From nested tuples. ("table", index) is a load, and a string names an argument."""
    builder = Builder()
    named = dict(zip("sbhqk", (builder.score, *builder.positions), strict=True))

    def value(term):
        if not isinstance(term, tuple):
            return named[term] if isinstance(term, str) else builder.constant(term)
        operands = [value(each) for each in term[1:]]
        if term[0] == "table":
            return builder.load(builder.capture("float32", len(operands)), operands)
        return builder.apply(term[0], *operands)

    return builder.finish(value(expression))


def fact(expression, pattern):
    return re.findall(pattern, source_of(build(expression).program))


@pytest.mark.parametrize(
    ("index", "indexed_by"),
    [
        ("h", "kKey"),
        (("floor_divide", "k", 4), "kKey"),
        (("add", "q", "b"), "kQuery"),
        (("abs", ("sub", "k", "q")), "kDistance"),
        (("sub", ("add", "q", 2**40), "k"), "kDistance"),
        (("add", "q", "k"), "kAnything"),
        (("sub", ("add", "q", "q"), "k"), "kAnything"),
        (("add", ("sub", "q", "k"), ("floor_divide", "k", 4)), "kAnything"),
        (("to_int32", "s"), "kAnything"),
    ],
)
def test_gradients_are_summed_only_among_scores_that_read_one_element(index, indexed_by):
    assert fact(("add", "s", ("table", "h", index)), r"IndexedBy::(\w+)") == [indexed_by]


@pytest.mark.parametrize(
    ("expression", "slope"),
    [
        (("sub", "s", ("table", "q")), "kOne"),
        (("add", "s", "s"), "kOfPosition"),
        (("sub", 1.0, "s"), "kOfPosition"),
        (("where", ("gt", "q", "k"), "s", -math.inf), "kOfPosition"),
        (("table", "k"), "kOfPosition"),
        (("where", ("gt", "s", 0), "s", 0), "kOfScore"),
        (("mul", 2.0, ("tanh", "s")), "kOfScore"),
    ],
)
def test_what_the_slope_depends_on(expression, slope):
    assert fact(expression, r"Slope::(\w+)") == [slope]


def test_nothing_that_an_index_depends_on_is_approximate():
    assert fact(("div", "q", 3), "fast_reciprocal")
    assert fact(("table", ("to_int32", ("div", "q", 3))), r"v\d+ = v\d+ / v\d+")
    assert "fast_tanh" not in source_of(build(("tanh", "s")).program, exact=True)


def test_constants_are_no_part_of_the_program():
    one, other = (
        build(("add", ("mul", "s", x), ("sub", "q", n))) for x, n in ((1.0, 1), (1e300, -7))
    )
    assert one.program == other.program and ScoreFunction.from_text(other.to_text()) == other
    assert constant_words(other) == [*struct.unpack("i", struct.pack("f", math.inf)), -7]
