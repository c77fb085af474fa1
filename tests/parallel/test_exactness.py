"""`precise` and `batch_invariant` under context parallelism: a2a keeps them, the others refuse."""

import pytest
import torch

from harness import Case, run, targets
from harness.ranks import Ranks
from harness.sharded import MODES, sharded_attention
from harness.switches import batch_invariant, precise

CASE = Case(128, 128, mask_type="causal", values="common_key")
SWITCHES = {"precise": precise, "batch_invariant": batch_invariant}
each_switch = pytest.mark.parametrize("switch", SWITCHES)


@pytest.fixture(scope="module")
def ranks():
    ranks = Ranks(2)
    yield ranks
    ranks.close()


def on_rank_equal_one_process(switch):
    # By default, the products of so few queries are summed in another order.
    case = CASE if switch == "precise" else Case(4, 128, heads=2, kv_heads=2, dtype="fp32")
    target = SWITCHES[switch](targets.FLASH_CPU)
    sharded = run(case, target, attention=sharded_attention(case, "a2a"))
    whole, without = run(case, target), run(case, targets.FLASH_CPU)
    return [all(torch.equal(sharded[n], other[n]) for n in sharded) for other in (whole, without)]


@each_switch
def test_a2a_gives_the_bits_of_one_process_with_the_switch(ranks, switch):
    assert ranks.run(on_rank_equal_one_process, switch) == [[True, False]] * 2


def on_rank_refuse(switch, mode):
    with pytest.raises(ValueError, match=f"{switch}.*'a2a'"):
        run(CASE, SWITCHES[switch](targets.FLASH_CPU), attention=sharded_attention(CASE, mode))


@each_switch
@pytest.mark.parametrize("mode", MODES[:2])
def test_modes_that_split_the_keys_refuse(ranks, switch, mode):
    ranks.run(on_rank_refuse, switch, mode)
