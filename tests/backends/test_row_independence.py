"""By default, no bit of a causal row depends on the values of later tokens or of other queries."""

from dataclasses import replace

import pytest
import torch

from harness import Case, make_data, run, targets
from harness.bits import FEATURES, assert_same_bits, each_feature, rows_of

# The deviation of the kept rows' scores, and the factor of the changed queries and keys. A kernel
# may treat peaked or large scores in a way of its own, which must not spread to their neighbours.
SPREADS = [(3, 3), (1, 30), (8, 1), (3, 1000)]


@targets.on(targets.OWN_BACKENDS)
@each_feature
@pytest.mark.parametrize("step", ["prefill", "decode"])
def test_other_rows_values_change_no_bit(target, feature, step):
    target.require()
    keys, sizes = (1024, [64, 128, 256]) if target.is_gpu else (160, [32])
    for size in sizes:
        check_rows(target, keys if step == "prefill" else 8, keys, size, feature)


@targets.on(targets.OWN_BACKENDS)
def test_nor_in_float32(target):
    target.require()
    check_rows(target, 200, 200, 64, "plain", dtype="fp32")


def check_rows(target, queries, keys, size, feature, dtype="bf16"):
    case = Case(queries, keys, 1, 2, 1, size, size, mask_type="causal_bottom_right")
    case = case.but(lse=True, train=False, dtype=dtype, **FEATURES[feature])
    data, other = (make_data(case.but(seed=seed), target.device) for seed in (0, 1))
    # Each change: the rows that are kept, and the keys that are.
    cuts = (queries // 3, queries * 3 // 5 + 1, queries - 2)
    changes = [(slice(cut), slice(cut + keys - queries)) for cut in cuts]
    changes.append((slice(0, None, 3), slice(None)))
    for spread, factor in SPREADS:
        own = replace(data, q=data.q * spread)
        expected = run(case, target, own)
        for rows, seen in changes:
            q, k, v = other.q * factor, other.k * factor, other.v.clone()
            q[:, rows], k[:, seen], v[:, seen] = own.q[:, rows], own.k[:, seen], own.v[:, seen]
            found = run(case, target, replace(own, q=q, k=k, v=v))
            context = f"{size=}, {spread=}, {factor=}, {rows=}"
            assert_same_bits(rows_of(found, 0, rows), rows_of(expected, 0, rows), context)


@targets.on(targets.OWN_BACKENDS)
def test_other_sequences_and_heads_change_no_bit(target):
    target.require()
    for queries, keys in ((40, 40), (300, 300), (1, 2000)):
        case = Case(queries, keys, 3, 4, 1, mask_type="causal_bottom_right", values="peaked")
        data = make_data(case := case.but(train=False), target.device)
        expected = run(case, target, data)["out"]
        data.q[:, :, 1:] *= 30
        data.k[1:] *= 1000
        assert torch.equal(run(case, target, data)["out"][0, :, 0], expected[0, :, 0])
