"""Context parallelism on real processes. The functions that begin `on_rank` run on every rank."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import combinations, product
from pathlib import Path
from random import Random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import te_attn
from harness import Case, failure, make_data, packed, run, targets
from harness.case import DTYPES
from harness.draw import SCALE, SEED
from harness.dropout import distinct_rows, recover_keep
from harness.ranks import Ranks
from harness.sharded import (
    MODES,
    check_sharded,
    draw_divisible,
    essentials,
    group_for,
    pairs,
    sharded_attention,
)
from harness.verdict import report
from te_attn import context_parallel
from te_attn._core.operands import Outputs
from te_attn._torch.op import views
from te_attn._torch.parallel.group import Group
from te_attn._torch.parallel.merge import Merge

every_mode = pytest.mark.parametrize("mode", MODES)
both_sizes = pytest.mark.parametrize("size", [2, 4])


@pytest.fixture(scope="module")
def ranks():
    by_size = {size: Ranks(size) for size in (2, 4)}
    yield by_size
    for each in by_size.values():
        each.close()


def drawn(count, mode, size, *settings):
    random = Random(f"{SEED} {mode} {size} {settings}")
    return [draw_divisible(random, mode, size, *settings) for _ in range(round(count * SCALE))]


@every_mode
@both_sizes
def test_drawn_problems(ranks, size, mode):
    sizes = [(8, 8), (16, 16), (24, 8)]
    for target, dtypes, count in (
        (targets.FLASH_CPU, ["fp32", "fp32", "bf16"], 24),
        (targets.UNFUSED_CPU, ["fp64"], 12),
    ):
        check_sharded(ranks[size], drawn(count, mode, size, sizes, dtypes, 90), target, mode)


@every_mode
@both_sizes
def test_essentials(ranks, size, mode):
    check_sharded(
        ranks[size], essentials(size, dtype="fp32", head_qk=8, head_v=8), targets.AUTO_CPU, mode
    )


@targets.on([targets.SM90, targets.SM80, targets.FUSED])
def test_two_processes_share_a_gpu(ranks, target):
    target.require()
    for mode in MODES[:3]:
        cases = essentials(2)
        if target is not targets.FUSED:  # which shifts no diagonal, and takes a second to plan each
            cases += drawn(8, mode, 2, [(64, 64), (128, 128), (192, 128)], ["bf16"], 900)
        check_sharded(ranks[2], cases, target, mode)
        assert all(ranks[2].run(on_rank_compare_patterns, target, mode))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_merge_weighs_blocks_by_their_sums(device):
    torch.manual_seed(0)
    for dtype, width, count, order in product(
        DTYPES.values(), (72, 6), (1, 7, 10), [(0, 1), (1, 0)]
    ):
        outs = torch.randn(count, 5, 37, 3, width, device=device, dtype=dtype)
        outs = outs.permute(0, *(1 + axis for axis in order), 3, 4)
        wide = torch.promote_types(dtype, torch.float32)
        lses = 3 * torch.randn(outs.shape[:4], device=device, dtype=wide).mT.contiguous()
        expected = (lses.softmax(0).mT[..., None] * outs).sum(0)
        first, *others = map(Outputs, outs, lses)
        merge = Merge(first)
        for block in others:
            merge.add(block)
        torch.testing.assert_close(merge.finish().out, expected)
        torch.testing.assert_close(merge.finish().lse, lses.logsumexp(0))


def on_rank_compare_patterns(target, mode):
    """Whether every block of every head drops scores of its own."""
    case = Case(256, 256, 1, 2, 2, dropout=0.5)
    with target.active():
        keep = recover_keep(
            case, make_data(case, target.device), "fused", sharded_attention(case, mode)
        )
    blocks = (
        distinct_rows(keep, target.backend)
        .cpu()
        .reshape(2, 4, -1, 4, 64)
        .transpose(2, 3)
        .reshape(32, -1)
    )
    return all(0.4 < (a == b).float().mean() < 0.6 for a, b in combinations(blocks, 2))


def test_every_edge_of_a_window(ranks):
    """Blocks are skipped, or left unmasked, by comparing the window with chunks of 3 tokens."""
    base = Case(24, 24, 1, 1, 1, 8, 8, dtype="fp32")
    cases = [base.but(window=(left, right)) for left in range(8) for right in (0, 7 - left)]
    thd = packed([24, 8, 13], gap=8, heads=1, kv_heads=1, dtype="fp32")
    cases += [thd.but(window=(left, 0)) for left in range(8)]
    check_sharded(ranks[4], cases, targets.FLASH_CPU, "p2p")


@every_mode
def test_empty_tensors(ranks, mode):
    causal = Case(8, 16, mask_type="causal_bottom_right", max_logit=True, dtype="fp32")
    cases = [causal.but(batch=0), causal, causal.but(seq_q=0), causal.but(seq_kv=0)]
    check_sharded(ranks[4], [*cases, packed([0, 0], gap=8)], targets.AUTO_CPU, mode)


def on_rank_judge_extreme_bias(target):
    case = Case(16, 16, dtype="fp32", bias_type="post_scale_bias")
    data = make_data(case, "cpu")
    data.bias[:, :, 0] = torch.finfo(torch.float32).min
    data.bias[:, :, 5] = -torch.inf
    data.bias[:, :, 9, :12] = -torch.inf
    data.bias[:, :, 14, 4:8] += 500
    return failure(case, target, data, sharded_attention(case, "p2p"))


@targets.on([targets.FLASH_CPU, targets.UNFUSED_CPU])
def test_merging_survives_extreme_biases(ranks, target):
    report(ranks[2].run(on_rank_judge_extreme_bias, target))


def on_rank_checkpoint():
    case = Case(32, 32, dtype="fp32", mask_type="causal", dropout=0.3)
    for mode in MODES:
        attention = sharded_attention(case, mode)
        replayed = partial(checkpoint, attention, use_reentrant=False)
        expected = run(case, targets.AUTO_CPU)
        torch.testing.assert_close(run(case, targets.AUTO_CPU, attention=replayed), expected)


def test_checkpointed_dropout_equals_one_process(ranks):
    ranks[4].run(on_rank_checkpoint)


def random_qkv(*shape):
    torch.manual_seed(0)
    return torch.randn(3, *shape).unbind()


def on_rank_change_groups():
    qkv = random_qkv(16, 2, 4, 8)
    module = te_attn.DotProductAttention(4, 8)
    expected = module(*qkv)
    alone, _ = dist.new_subgroups(1)
    compiled = torch.compile(module, backend="eager")
    for group, mode, call in (
        (dist.group.WORLD, "p2p", module),
        (pairs()[1], "A2A", module),
        (None, None, module),
        ([alone, pairs()[0]], "a2a+p2p", module),
        (alone, "all_gather", module),
        (dist.group.WORLD, "p2p", compiled),
    ):
        module.set_context_parallel_group(group, None, None, mode)
        shard = partial(context_parallel.shard, cp_group=group, dim=0)
        out = call(*(shard(tensor).requires_grad_() for tensor in qkv))
        torch.testing.assert_close(out.mul_(2), 2 * shard(expected))
        assert module.last_selection.backend == "flash"


def test_the_group_may_change_between_calls(ranks):
    ranks[4].run(on_rank_change_groups)


def on_rank_split_heads_too():
    qkv = random_qkv(16, 2, 12, 8)
    settings = {"attention_dropout": 0.2, "kv_channels": 8}
    torch.manual_seed(1)
    expected = te_attn.DotProductAttention(12, **settings)(*qkv, core_attention_bias_type="alibi")
    tp_group, cp_group = pairs()

    def mine(tensor):
        return context_parallel.shard(tensor, cp_group, dim=0).chunk(2, 2)[tp_group.rank()]

    for mode in MODES[:3]:
        module = te_attn.DotProductAttention(
            12, tp_group=tp_group, cp_group=cp_group, cp_comm_type=mode, **settings
        )
        torch.manual_seed(1)
        out = module(*map(mine, qkv), core_attention_bias_type="alibi")
        torch.testing.assert_close(out, mine(expected))


def test_tensor_parallel_heads_keep_their_slopes_and_patterns(ranks):
    ranks[4].run(on_rank_split_heads_too)


class Layer(torch.nn.Module):
    def __init__(self, cp_group=None):
        super().__init__()
        torch.manual_seed(0)
        self.project = torch.nn.Linear(8, 3 * 2 * 8)
        self.attention = te_attn.DotProductAttention(
            2, 8, qkv_format="bshd", softmax_type="learnable", cp_group=cp_group
        )

    def forward(self, tokens):
        qkv = self.project(tokens).unflatten(-1, (3, 2, 8))
        return self.attention(qkv_layer=qkv).square().mean()


def on_rank_train(wrapper):
    whole, tokens = Layer(), torch.randn(2, 16, 8)
    whole(tokens).backward()
    cp_group, across = pairs()
    layer = Layer(cp_group)
    if wrapper == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(layer)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")
        wrapped = fully_shard(layer, mesh=mesh)
    mine = context_parallel.shard(tokens.chunk(2)[across.rank()], cp_group, dim=1)
    for _ in range(2):
        wrapped(mine).backward()
    for parameter, expected in zip(layer.parameters(), whole.parameters(), strict=True):
        gradient = parameter.grad if wrapper == "ddp" else parameter.grad.full_tensor()
        torch.testing.assert_close(gradient, 2 * expected.grad)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_data_parallel_wrappers(ranks, wrapper):
    ranks[4].run(on_rank_train, wrapper)


@contextmanager
def no_communication():
    names = ("all_gather", "all_to_all_single", "all_reduce")
    with mock.patch.multiple(dist, **dict.fromkeys(names, None)):
        yield


def cumulative(*values):
    return torch.tensor(values, dtype=torch.int32)


def thd(cu_seqlens, padded=None):
    lengths = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_kv": cu_seqlens}
    lengths |= {"cu_seqlens_q_padded": padded, "cu_seqlens_kv_padded": padded}
    return {"qkv_format": "thd", "attn_mask_type": "padding_causal", **lengths}


def on_rank_provoke_errors(mode):
    group, messages = group_for(mode), []

    def refused(match, shape=(4, 1, 4, 8), dtype=torch.float32, settings=None, **keywords):
        settings = {"cp_group": group, "cp_comm_type": mode} | (settings or {})
        module = te_attn.DotProductAttention(shape[-2], 8, **settings)
        with no_communication(), pytest.raises((ValueError, TypeError), match=match) as caught:
            module(*torch.zeros(3, *shape, dtype=dtype), **keywords)
        messages.append(str(caught.value))

    def bias(*shape):
        tensor = torch.zeros(shape)
        return {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": tensor}

    tokens = (4, 4, 8)
    refused("3 tokens on each of 4 ranks", (3, 1, 4, 8))
    refused(
        "cu_seqlens_q holds a sequence of 12 .* multiple of 8", tokens, **thd(cumulative(0, 12, 16))
    )
    refused("cu_seqlens_q ends at 8; expected the 16 tokens", tokens, **thd(cumulative(0, 8)))
    policy = {"sequence_ids": torch.tensor([0]), "mask_type": "padding", "window_size": None}
    by_policy = {"attn_mask_type": None, "thd_attention_policies": [policy]}
    refused(
        "expected None with thd_attention_policies", tokens, **thd(cumulative(0, 16)) | by_policy
    )
    refused("running total", tokens, **thd(cumulative(0, 24, 16)))
    refused(
        "9 tokens; expected at most 8", tokens, **thd(cumulative(0, 9, 12), cumulative(0, 8, 16))
    )
    refused("17 tokens; expected at most 16", cu_seqlens_q=cumulative(0, 17))
    refused("core_attention_bias .* 'thd'", tokens, **thd(cumulative(0, 16)), **bias(1, 4, 1, 1))
    refused(r"core_attention_bias .* \[1, 4, 4, 16\]", **bias(1, 4, 4, 4))
    refused("flash is forced", dtype=torch.float64, settings={"backend": "flash"})
    refused("inference_params", inference_params=te_attn.InferenceParams(1, 8, 4, 8, torch.float32))
    refused("cp_comm_type is 'ring'", settings={"cp_comm_type": "ring"})
    refused(
        "cp_comm_type .* expects", settings={"cp_comm_type": "p2p" if "+" in mode else "a2a+p2p"}
    )
    refused("cp_group is 4", settings={"cp_group": 4})
    if "a2a" in mode:
        refused("3 heads", (4, 1, 3, 8))
    module = te_attn.DotProductAttention(4, 8, cp_group=group, cp_comm_type=mode)
    q = torch.ones(4, 1, 4, 8, requires_grad=True)
    with no_communication(), pytest.raises(ValueError, match=r"torch\.func"):
        torch.func.grad(lambda q: module(q, q, q).sum())(q)
    if mode != "a2a":
        out = module(q, q, q)
        with pytest.raises(ValueError, match="second derivative"):
            torch.autograd.grad(out.sum(), q, create_graph=True)
    torch.testing.assert_close(module(q, q, q), q.flatten(2))  # the group is still in step
    return messages


@every_mode
def test_every_rank_raises_the_same_error_before_communicating(ranks, mode):
    first, *others = ranks[4].run(on_rank_provoke_errors, mode)
    assert all(messages == first for messages in others)


def on_rank_lose_the_last(mode, how):
    dist.barrier()  # on a busy machine, ranks get here further apart than the time-out
    group = dist.new_group(timeout=timedelta(seconds=5))
    module = te_attn.DotProductAttention(4, 8, cp_group=group, cp_comm_type=mode)
    qkv = [tensor.requires_grad_() for tensor in random_qkv(4, 1, 4, 8)]
    dist.barrier()
    out = module(*qkv)
    dist.barrier(group)
    time.sleep(0.2)  # so that all have left the barrier
    if dist.get_rank() == 3:
        os._exit(1) if how == "dies" else time.sleep(300)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        out.sum().backward()
    return time.monotonic() - start


@pytest.mark.parametrize(
    ("mode", "how"), [("p2p", "dies"), ("p2p", "hangs"), ("all_gather", "dies"), ("a2a", "dies")]
)
def test_a_lost_rank_is_an_error_on_the_others(mode, how):
    waits = Ranks(4).run(on_rank_lose_the_last, mode, how, may_die=[3])
    assert len(waits) == 3 and max(waits) < 15


def on_rank_trace_the_ring():
    events, pass_on, forward = [], Group.pass_on, views.forward

    def sending(group, tensors):
        events.append("send")
        arrival = pass_on(group, tensors)
        return lambda: (events.append("wait"), arrival())[1]

    def computing(*arguments):
        events.append("block")
        return forward(*arguments)

    def saving(tensor):
        saved.append(tensor.nbytes)
        return tensor

    qkv, saved = [tensor.requires_grad_() for tensor in random_qkv(8, 1, 2, 64)], []
    with (
        mock.patch.object(Group, "pass_on", sending),
        mock.patch.object(views, "forward", computing),
        torch.autograd.graph.saved_tensors_hooks(saving, lambda tensor: tensor),
    ):
        te_attn.DotProductAttention(2, 64, cp_group=dist.group.WORLD)(*qkv)
    return " ".join(events), sum(saved) / qkv[0].nbytes


def test_a_causal_ring_is_balanced_overlapped_and_saves_only_its_shard(ranks):
    expected = "send block block block wait " + "send block block wait " * 2 + "block block"
    for events, saved in ranks[4].run(on_rank_trace_the_ring):
        assert events == expected and saved < 4.1


def test_the_order_of_tokens():
    assert context_parallel.indices(16, 2, 0).tolist() == [0, 1, 2, 3, 12, 13, 14, 15]
    assert context_parallel.indices(16, 2, 1).tolist() == list(range(4, 12))
    packing = {"cu_seqlens_padded": cumulative(0, 8, 8, 12)}
    assert context_parallel.indices(12, 2, 0, **packing).tolist() == [0, 1, 6, 7, 8, 11]
    assert context_parallel.indices(12, 2, 1, **packing).tolist() == [2, 3, 4, 5, 9, 10]
    with pytest.raises(ValueError, match="10 tokens; expected a multiple of 4"):
        context_parallel.indices(10, 2, 0)
    with pytest.raises(ValueError, match="cu_seqlens_padded ends at 12"):
        context_parallel.indices(16, 2, 0, **packing)
    with pytest.raises(ValueError, match="cp_rank is 2"):
        context_parallel.indices(16, 2, 2)


def on_rank_pad_shard_and_gather():
    group = group_for("a2a+p2p")
    labels, starts = context_parallel.pad(
        torch.arange(10), cumulative(0, 7, 7, 10), group, value=-1
    )
    assert labels.tolist() == [*range(7), -1, 7, 8, 9, *[-1] * 5]
    assert starts.tolist() == [0, 8, 8, 16]
    where = {"dim": -1, "cu_seqlens_padded": starts}
    mine = context_parallel.shard(labels[None], group, **where)
    assert torch.equal(context_parallel.gather(mine, group, **where), labels[None])
    return mine[0].tolist()


def test_padding_sharding_and_gathering(ranks):
    shards = ranks[4].run(on_rank_pad_shard_and_gather)
    assert shards == [[0, -1, 7, -1], [1, 6, 8, -1], [2, 5, 9, -1], [3, 4, -1, -1]]


def output_of(*arguments):
    root = Path(__file__).parents[2]
    paths = os.pathsep.join([str(Path(te_attn.__file__).parents[1]), *sys.path])
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_example_learns_as_one_process_does():
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    output = output_of(*launch.split(), "docs/examples/context_parallel.py", "--length=128")
    found = re.findall(r"loss (\S+), undivided (\S+)", output)
    split, whole = torch.tensor([list(map(float, pair)) for pair in found]).T
    torch.testing.assert_close(
        split, whole, rtol=0, atol=0.02 if torch.cuda.is_available() else 2e-4
    )
    assert split[-1] < split[0] - 1


def test_the_ring_benchmark_runs():
    output = output_of("scripts/bench_ring.py", "--tokens=64", "--ranks=2")
    assert output.count("of the undivided throughput") == 2
