"""The choices among flash's GPU algorithms, which need no GPU."""

from dataclasses import replace

import pytest

from te_attn._bench.rows import find_rows
from te_attn._core.device import made_up_device
from te_attn._core.rules.flash_plan import Switches, plan

HOPPER = made_up_device("sm90")
(LLAMA,) = find_rows(["llama3-8b"])


def planned(switches=(), device=HOPPER, **changes):
    return plan(replace(LLAMA, **changes).problem(train=True), device, Switches(*switches))


def test_one_pass_needs_rows_that_see_many_keys():
    assert planned().one_pass
    assert not planned(window=127).one_pass
    assert not planned(seq_q=512, seq_kv=512).one_pass


def test_a_small_call_needs_fewer_keys_for_one_pass():
    sizes = {"seq_q": 640, "seq_kv": 640, "heads": 20, "kv_heads": 20, "mask_type": "no_mask"}
    assert planned(batch=2, **sizes).one_pass
    assert not planned(batch=32, **sizes).one_pass
    sizes |= {"seq_q": 512, "seq_kv": 512}
    assert planned(batch=1, **sizes).one_pass
    assert not planned(batch=8, **sizes).one_pass
    sizes |= {"seq_q": 256, "seq_kv": 256, "mask_type": "causal"}
    assert planned(batch=2, **sizes).one_pass
    assert not planned(batch=8, **sizes).one_pass


@pytest.mark.parametrize(
    ("feature", "keys"),
    [({"dropout": 0.1}, 384), ({"softcap": 30.0}, 384), ({"bias_type": "alibi"}, 640)],
)
def test_features_make_one_pass_pay_sooner(feature, keys):
    sizes = {"batch": 64, "kv_heads": 32, "head_qk": 64, "head_v": 64, "mask_type": "no_mask"}
    sizes |= {"seq_q": keys, "seq_kv": keys}
    assert planned(**sizes, **feature).one_pass
    assert not planned(**sizes).one_pass
    assert not planned(**sizes | {"seq_q": keys // 2, "seq_kv": keys // 2}, **feature).one_pass


def test_a_group_that_splits_into_single_heads_needs_more_keys_for_one_pass():
    sizes = {"batch": 8, "seq_q": 1600, "seq_kv": 1600, "kv_heads": 4}
    assert planned(heads=32, **sizes).one_pass
    assert not planned(heads=28, **sizes).one_pass


def test_determinism_overrules_the_switch():
    assert not planned(("", "", "one_pass"), deterministic=True).one_pass


def test_a_group_is_split_to_fit_the_cache_or_fill_the_device():
    assert planned().key_parts == 4
    assert planned(deterministic=True).key_parts == 1
    assert planned(deterministic=True, batch=1, seq_q=1024, seq_kv=1024).key_parts == 4


def test_few_keys_have_their_queries_split_too():
    assert planned(batch=1, heads=8, kv_heads=8, seq_q=4096, seq_kv=77).key_parts == 8


@pytest.mark.parametrize(
    ("seq", "heads", "mask_type", "parts"),
    [
        (1024, 16, "no_mask", 1),
        (1024, 16, "causal", 1),
        (4096, 3, "no_mask", 1),
        (4096, 3, "causal", 2),
        (4096, 1, "no_mask", 4),
    ],
)
def test_queries_are_split_only_if_that_pays_for_the_sums(seq, heads, mask_type, parts):
    sizes = {"batch": 1, "seq_q": seq, "seq_kv": seq, "heads": heads, "kv_heads": heads}
    assert planned(mask_type=mask_type, **sizes).key_parts == parts


def test_one_pass_splits_short_queries_while_that_fills_idle_multiprocessors():
    sizes = {"batch": 1, "seq_q": 512, "seq_kv": 512}
    assert planned(heads=14, kv_heads=2, **sizes).key_parts == 2 * 7
    assert planned(heads=14, kv_heads=2, deterministic=True, **sizes).key_parts == 7
    assert planned(heads=32, kv_heads=8, **sizes).key_parts == 4


@pytest.mark.parametrize(("kv_heads", "head"), [(8, 128), (1, 128), (8, 8)])
def test_long_sequences_get_no_large_scratch(kv_heads, head):
    sizes = {"seq_q": 131072, "seq_kv": 131072, "head_qk": head, "head_v": head}
    chosen = planned(kv_heads=kv_heads, **sizes)
    assert (chosen.one_pass, chosen.key_parts) == (False, 1)


def test_short_sequences_go_to_small_blocks():
    short = {"seq_q": 49, "seq_kv": 49, "batch": 64}
    assert not planned(**short).uses_sm90
    assert planned(["sm90"], **short).uses_sm90
    assert planned(**short | {"batch": 1, "kv_heads": 1}).uses_sm90  # one block would do it all


def test_a_smaller_limit_applies_to_the_sm80_family_alone():
    assert planned(("SM80", "99")).shared_limit == 99 * 1024
    assert planned(("", "99")).shared_limit == 227 * 1024


def test_bad_switches_are_named():
    with pytest.raises(ValueError, match="TE_ATTN_FLASH_SHARED_KB is '64'; expected one of 99"):
        planned(("", "64"))
    with pytest.raises(ValueError, match="'sm90', which is not built"):
        planned(("sm90",), made_up_device("sm80"))


def test_only_a_small_bias_is_summed_in_parts():
    biased = {"bias_type": "post_scale_bias", "batch": 64}
    assert planned(**biased).bias_parts == (1, 32)
    small = biased | {"seq_q": 64, "seq_kv": 128}
    assert planned(**small).bias_parts == (4, 32)  # one block for each multiprocessor
    assert planned(["sm80"], **small).bias_parts == (8, 32)  # mma.sync runs two on each
