"""One context-parallel call. Every check comes before the first exchange of tensors."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from te_attn._core.operands import CAPTURED, TABLE, Inputs, Operands
from te_attn._core.options import Options
from te_attn._torch.arguments.scalars import choice
from te_attn._torch.internals import never_compiled
from te_attn._torch.op import layout
from te_attn._torch.op.attend import attend_checked, gradient_needs, wanted_gradients
from te_attn._torch.op.describe import describe_problem
from te_attn._torch.op.higher_order import is_transformed
from te_attn._torch.op.library import with_captured_gradients
from te_attn._torch.op.steps import draw_seed, with_slopes
from te_attn._torch.parallel.agreement import check_agreement
from te_attn._torch.parallel.blocks import Blocks
from te_attn._torch.parallel.blockwise import attend_blockwise
from te_attn._torch.parallel.group import Group, read_groups
from te_attn._torch.parallel.heads import HeadExchange
from te_attn._torch.parallel.lengths import check_lengths
from te_attn._torch.parallel.routes import AllGather, Ring
from te_attn._torch.selection.choices import choose, current_settings
from te_attn._torch.selection.record import Record

COMM_TYPES = ("p2p", "all_gather", "a2a", "a2a+p2p")


def shard_count(cp_group: Any) -> int:
    return math.prod(group.size for group in read_groups(cp_group))


@never_compiled
def attend_sharded(
    operands: Operands, options: Options, cp_group: Any, comm_type: Any, record: Record
) -> tuple[Tensor, None, Tensor | None]:
    """As `attend_checked`, for this rank's tokens, with the max logit of all and no lse."""
    head_group, route = _read_mode(cp_group, comm_type)
    inputs = layout.canonical(with_slopes(operands, options), options)._replace(packed_mask=None)
    given = layout.keyword_operands(operands)
    captured = {name: given[name] for name in CAPTURED if name in given}
    options = with_captured_gradients(options._replace(packing=""), wanted_gradients(operands))
    settings, needs = current_settings(options.backend), gradient_needs(operands)
    if settings.check_values:
        check_agreement(inputs, options, comm_type.lower(), read_groups(cp_group))
    _refuse_unsupported(operands, inputs, options, head_group.size)
    ring_size = route.group.size
    if ring_size > 1 and (options.precise or options.batch_invariant or settings.batch_invariant):
        raise ValueError(
            f"{'precise' if options.precise else 'batch_invariant'} is set, and cp_comm_type "
            f"{comm_type!r} merges results over parts of the keys; expected 'a2a'"
        )
    match = check_lengths(inputs, options.q_format == "thd", head_group.size * ring_size)
    if options.dropout and inputs.seed is None:
        inputs = inputs._replace(seed=draw_seed(inputs.q))

    exchange, shaped = None, inputs
    if head_group.size > 1:
        exchange = HeadExchange(head_group, ring_size, inputs, options)
        options, shaped = exchange.options, exchange.scatter(shapes_only=True)
    blocks = Blocks(route.group, shaped, options, match) if ring_size > 1 else None
    if blocks and blocks.is_shifted and options.score_function:
        raise ValueError(
            "a score function is given with a bottom-right diagonal between unequal lengths; "
            f"expected cp_comm_type 'a2a', as {comm_type!r} moves the positions to align them"
        )
    calls = [(shaped, options)]
    if blocks:
        calls = [(block.inputs, block.options) for block in blocks.kinds(shaped)]
    for call, own in calls:  # raises if there is no backend for it
        problem = describe_problem(layout.as_operands(call, own, **captured), own, needs, settings)
        choose(problem, inputs.q.device, settings)

    if exchange:
        inputs = exchange.scatter()
    if blocks:
        out, max_logit = attend_blockwise(inputs, blocks, route, record, **captured)
    else:
        out, _, max_logit = attend_checked(
            layout.as_operands(inputs, options, **captured), options, record
        )
        out = layout.split_heads(out, inputs, options.q_format)
    if exchange:
        out, max_logit = exchange.collect(out, max_logit)
    return layout.merge_heads(out, options.q_format).contiguous(), None, max_logit


def _read_mode(cp_group: Any, comm_type: Any) -> tuple[Group, Ring | AllGather]:
    """The ranks that trade heads, and the route among those that share keys."""
    comm_type, groups = choice("cp_comm_type", comm_type, COMM_TYPES), read_groups(cp_group)
    if (len(groups) == 2) != (comm_type == "a2a+p2p"):
        came, expected = "one process group", "the pair [a2a_group, p2p_group]"
        if len(groups) == 2:
            came, expected = "a pair", came
        raise ValueError(f"cp_group is {came}; cp_comm_type {comm_type!r} expects {expected}")
    if comm_type == "a2a+p2p":
        return groups[0], Ring(groups[1])
    if comm_type == "a2a":
        return groups[0], Ring(Group())
    return Group(), Ring(groups[0]) if comm_type == "p2p" else AllGather(groups[0])


def _refuse_unsupported(
    operands: Operands, inputs: Inputs, options: Options, head_ranks: int
) -> None:
    if (heads := inputs.q.shape[2]) % head_ranks:
        raise ValueError(
            f"query_layer has {heads} heads; expected a multiple of the {head_ranks} ranks that "
            "a2a splits them over. cp_comm_type 'p2p' takes any number"
        )
    if options.q_format == "thd" and (inputs.bias is not None or inputs.mask is not None):
        name = "attention_mask" if inputs.bias is None else "core_attention_bias"
        raise ValueError(
            f"{name} is given with qkv_format 'thd' and a cp_group; expected 'bshd' or 'sbhd'"
        )
    if layout.e4m3_inputs(operands):
        raise ValueError("cp_group is set; expected None with float8_e4m3fn inputs")
    if inputs.mask_blocks is not None:
        raise ValueError(
            "attention_mask was made from a BlockMask, and cp_group is set; expected a tensor, "
            "or a score_fn that hides the same scores"
        )
    for name in layout.keyword_operands(operands).keys() - CAPTURED:  # nothing here would shard it
        raise ValueError(f"cp_group is set; expected None with {TABLE[name].feature}")
    if is_transformed(operands):
        raise ValueError("cp_group is set; expected None under torch.func and in forward mode")
