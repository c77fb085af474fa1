"""float32 stays float32 in flash, though a GPU multiplies it in 16-bit parts."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness import Case, check, make_data, run, targets
from harness.reference import reference

# The axis of a [batch, seq, heads, d] tensor along which magnitudes differ, and by how many powers
# of ten in either direction.
ROWS, COLUMNS, ELEMENTS, WHOLE = "1s11", "111d", "bshd", "1111"
MAGNITUDES = {
    "rows of dout": {"dout": (ROWS, 9)},
    "rows of v": {"v": (ROWS, 9)},
    "columns of dout": {"dout": (COLUMNS, 4)},
    "columns of v": {"v": (COLUMNS, 4)},
    "faint columns of dout and v": {"dout": (COLUMNS, 8), "v": (COLUMNS, 8)},
    "elements of dout and v": {"dout": (ELEMENTS, 6), "v": (ELEMENTS, 6)},
    "rows of q and k": {"q": (ROWS, 0.7), "k": (ROWS, 0.7)},
}
SMALL = Case(150, 210, 1, 2, 1, dtype="fp32", mask_type="causal_bottom_right")
on_flash = targets.on([targets.FLASH_CPU, *targets.FLASH_FAMILIES])


def factors(tensor, axes, decades):
    shape = [1 if axis == "1" else size for axis, size in zip(axes, tensor.shape, strict=True)]
    generator = torch.Generator().manual_seed(0)
    powers = decades * (2 * torch.rand(shape, generator=generator) - 1)
    return (10**powers).to(tensor.device)


@pytest.mark.parametrize("name", MAGNITUDES)
@on_flash
def test_magnitudes_that_differ_within_a_head(target, name):
    """The rule bounds each element by its own terms, so small ones cannot hide behind large."""
    target.require()
    data = make_data(SMALL, target.device)
    for operand, (axes, decades) in MAGNITUDES[name].items():
        tensor = getattr(data, operand)
        tensor *= factors(tensor, axes, decades)
    check(SMALL, target, data)


@pytest.mark.parametrize(("axes", "decades"), [(COLUMNS, 1), (WHOLE, 25)], ids=["columns", "whole"])
@on_flash
def test_queries_as_large_as_the_keys_are_small(target, axes, decades):
    target.require()
    data = make_data(SMALL, target.device)
    factor = factors(data.q, axes, decades) if axes == COLUMNS else 10.0**decades
    data.q *= factor
    data.k /= factor
    check(SMALL, target, data)


def sdpa_results(data):
    leaves = [tensor.clone().requires_grad_() for tensor in (data.q, data.k, data.v)]
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        heads_first = (leaf.transpose(1, 2) for leaf in leaves)
        out = torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)
    gradients = torch.autograd.grad(out, leaves, data.dout)
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *gradients), strict=True))


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("keys", [512, 32768])
@targets.on(targets.FLASH_FAMILIES)
def test_errors_are_at_most_twice_those_of_sdpa(target, keys, size):
    target.require()
    case = Case(512, keys, 1, 1, 1, size, size, "fp32")
    data = make_data(case, target.device)
    exact, ours = reference(case, data), run(case, target, data)
    for name, theirs in sdpa_results(data).items():
        for order in (2, torch.inf):
            own, peer = (
                (each - exact[name]).flatten().norm(order) for each in (ours[name], theirs)
            )
            assert own <= 2 * peer, (name, order)
