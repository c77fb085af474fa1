"""The error rule: a result may be as far from float64 as rounding explains, and no further.

Each result has two bounds, in the spreads of `rounding.py`. That on each element finds a fault in
a few places, and that on the error's norm a small one in many.
"""

import math

import torch

from harness.reference import solve
from harness.rounding import spreads

# About nine deviations. With up to 16 roundings behind an element it is the worst case too.
ELEMENT_SPREADS = 4
# The norm of many errors is close to 0.4 spreads. The fewer rows carry it, the more it varies.
NORM_SPREADS, NORM_SPREADS_OF_ONE_ROW = 0.75, 2.5
ROW_AXES = {"out": "real_q", "dq": "real_q", "dk": "real_kv", "dv": "real_kv"}


def violations(case, data, results, keep=None):
    return Rule(case, data, keep).violations(results)


class Rule:
    """The expected results of a case, and their bounds. `keep` is the dropout pattern."""

    def __init__(self, case, data, keep=None, centres_keys=False):
        solution = solve(case, data, keep)
        self.data, self.expected = data, solution.results
        self.spreads = spreads(case, data, solution, centres_keys)

    def violations(self, results):
        """One line about every result if any breaks the rule, else an empty string."""
        shapes = [{n: tuple(t.shape) for n, t in each.items()} for each in (results, self.expected)]
        if shapes[0] != shapes[1]:
            return "got shapes {}, expected {}".format(*shapes)
        shares, dirty = self.shares(results), self._with_dirty_padding(results)
        if not dirty and all(share <= 1 for pair in shares.values() for share in pair):
            return ""
        report = [self._describe(name, results[name], *pair) for name, pair in shares.items()]
        return " ".join(report + [f"!padding of {name} is not 0" for name in dirty])

    def shares(self, results):
        """By name, how much of its bound the worst element uses, and how much the norm does."""
        # A query's statistics reach the gradients of all its keys, so those count as one row too.
        heaviest_query = _heaviest_row(self.spreads["out"])
        pairs = []
        for name, spread in self.spreads.items():
            error = _deviation(results[name], self.expected[name])
            heaviest = _heaviest_row(spread).maximum(heaviest_query)
            norm_bound = spread.norm() * (NORM_SPREADS + NORM_SPREADS_OF_ONE_ROW * heaviest)
            of_norm = error.norm() / norm_bound if error.numel() else error.sum()
            pairs.append(torch.stack([_largest(error / spread) / ELEMENT_SPREADS, of_norm]))
        return dict(zip(self.spreads, torch.stack(pairs).tolist(), strict=True))

    def _with_dirty_padding(self, results):
        names = [name for name in ROW_AXES if name in results]
        padding = [~getattr(self.data, ROW_AXES[name])[:, :, None, None] for name in names]
        found = [((results[n] != 0) & rows).any() for n, rows in zip(names, padding, strict=True)]
        found = torch.stack(found).tolist()  # in one transfer from the device
        return [name for name, is_dirty in zip(names, found, strict=True) if is_dirty]

    def _describe(self, name, actual, of_element, of_norm):
        """For a wrong result, also its error and bound, and the box that wrong elements lie in."""
        summary = f"{name}={of_element:.2g}|{of_norm:.2g}"
        if of_element <= 1 and of_norm <= 1:
            return summary
        error, bound = _deviation(actual, self.expected[name]), ELEMENT_SPREADS * self.spreads[name]
        wrong = (~(error <= bound)).nonzero()
        if not len(wrong):
            relative = (error.norm() / self.expected[name].nan_to_num(neginf=0).norm()).item()
            return f"!{summary}(relative norm {relative:.2g}>{relative / of_norm:.2g})"
        worst = (error / bound).argmax()
        size = "NaN" if actual.isnan().any() else f"{error.flatten()[worst]:.2g}"
        corners = zip(wrong.amin(0).tolist(), wrong.amax(0).tolist(), strict=True)
        box = ",".join(f"{first}:{last + 1}" for first, last in corners)
        return f"!{summary}({size}>{bound.flatten()[worst]:.2g}, {len(wrong)} in [{box}])"


def _deviation(actual, expected):
    """Absolute differences; equal infinities agree, and NaN is infinitely wrong."""
    difference = torch.where(actual == expected, 0, (actual.double() - expected).abs())
    return difference.nan_to_num(math.inf, math.inf)


def _largest(tensor):
    return tensor.max() if tensor.numel() else tensor.sum()


def _heaviest_row(spread):
    """The largest norm of a row, as a share of the whole norm."""
    return (_largest(spread.norm(dim=-1)) / spread.norm()).nan_to_num(1)
