"""The error rule: a result may be twice as far from float64 as a naive version is, plus a floor.

It holds for each tensor apart, on its largest absolute error. Softcap gets a factor of three.
"""

import math

import torch

from harness.reference import naive, reference

# One naive run can be lucky, above all on a tensor of a few numbers, so we take several.
NAIVE_VARIANTS = 6
# Times the size of the result: one step of the naive version's rounding. float64 has no naive
# version.
FLOORS = {"bf16": 2**-7, "fp16": 2**-10, "fp32": 2**-20, "fp64": 2**-40}
ROW_AXES = {"out": "real_q", "dq": "real_q", "dk": "real_kv", "dv": "real_kv"}


def violations(case, data, results, keep=None):
    """One line with each tensor's error/bound if any breaks the rule, else an empty string."""
    expected = reference(case, data, keep)
    shapes = [{name: tuple(t.shape) for name, t in each.items()} for each in (results, expected)]
    if shapes[0] != shapes[1]:
        return "got shapes {}, expected {}".format(*shapes)

    errors = _errors(results, expected)
    floors = _floors(case, expected)
    factor = 3 if case.softcap else 2
    bounds = dict(floors)
    for variant in range(0 if case.dtype == "fp64" else NAIVE_VARIANTS):
        if all(errors[name] <= bounds[name] for name in errors):
            break
        for name, error in _errors(naive(case, data, keep, variant), expected).items():
            assert error < math.inf, f"the naive {name} overflowed, so it bounds nothing"
            bounds[name] = max(bounds[name], factor * error + floors[name])

    dirty = _with_dirty_padding(data, results)
    if not dirty and all(errors[name] <= bounds[name] for name in errors):
        return ""
    report = [_describe(n, results[n], expected[n], errors[n], bounds[n]) for n in errors]
    return " ".join(report + [f"!padding of {name} is not 0" for name in dirty])


def _deviation(actual, expected):
    """Absolute differences; equal infinities agree, and NaN is infinitely wrong."""
    difference = torch.where(actual == expected, 0, (actual.double() - expected).abs())
    return difference.nan_to_num(math.inf, math.inf)


def _largest_of_each(tensors):
    """By name, in one transfer from the device."""
    largest = [t.max() if t.numel() else t.new_zeros(()) for t in tensors.values()]
    return dict(zip(tensors, torch.stack(largest).tolist(), strict=True))


def _errors(results, expected):
    return _largest_of_each({name: _deviation(results[name], expected[name]) for name in expected})


def _floors(case, expected):
    sizes = _largest_of_each({name: t.abs().nan_to_num(posinf=0) for name, t in expected.items()})
    return {name: FLOORS[case.dtype] * (size + 0.3) for name, size in sizes.items()}


def _with_dirty_padding(data, results):
    nonzero = {
        name: (results[name] != 0) & ~getattr(data, real)[:, :, None, None]
        for name, real in ROW_AXES.items()
        if name in results
    }
    return [name for name, found in _largest_of_each(nonzero).items() if found]


def _describe(name, actual, expected, error, bound):
    """For a wrong tensor, also how many elements are wrong and the box of indices they lie in."""
    if error <= bound:
        return f"{name}={error:.2g}/{bound:.2g}"
    wrong = (_deviation(actual, expected) > bound).nonzero()
    corners = zip(wrong.amin(0).tolist(), wrong.amax(0).tolist(), strict=True)
    box = ",".join(f"{first}:{last + 1}" for first, last in corners)
    size = "NaN" if actual.isnan().any() else f"{error:.2g}"
    return f"!{name}={size}/{bound:.2g}({len(wrong)} in [{box}])"
