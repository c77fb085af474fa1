"""`score_fn`: what it may do, what it combines with, and what is said of one that cannot run."""

import math

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import te_attn
from harness import score_reference, targets
from te_attn._torch.backends.unfused import tiling

anywhere = targets.on([targets.AUTO_CPU, targets.AUTO_GPU])
FULL = {"qkv_format": "bshd", "attn_mask_type": "no_mask"}


def inputs(target=targets.AUTO_CPU, seq=12):
    """q, k, v, and a table to learn."""
    torch.manual_seed(0)
    dtype, size = (torch.bfloat16, 64) if target.is_gpu else (torch.float64, 8)
    qkv = torch.randn(3, 2, seq, 4, size, device=target.device).to(dtype)
    table = torch.randn(4, 9, device=target.device).to(torch.promote_types(dtype, torch.float32))
    return [x.requires_grad_() for x in qkv.unbind()], table.requires_grad_()


def relative(table):
    return lambda s, b, h, q, k: s * (1 + b / 4) + table[h, (q - k).clamp(-4, 4) + 4] + s * (q % 2)


def attend(q, k, v, score_fn, **keywords):
    return te_attn.attention(q, k, v, score_fn=score_fn, **FULL | keywords)


SPELLINGS = {
    "reflected": lambda t: (
        lambda s, b, h, q, k: (
            t[0, 0] * s + t[1, 1] / (2 + s.sin()) - t[2, 2] ** 2 * (1 - t[2, 3]) ** k
        )
    ),
    "tensor first": lambda t: lambda s, b, h, q, k: torch.where(t[0, 0] < s, s, t[0, 1] - s),
    "compared": lambda t: (
        lambda s, b, h, q, k: s + (q >= k) + 2 * (q == k) - (k > 3).int() + (q != 2) * (k <= 5)
    ),
    "computed tensor": lambda t: lambda s, b, h, q, k: s + t.softmax(0).sum(1).exp()[h] * (q - k),
    "open axis": lambda t: (
        lambda s, b, h, q, k: s + (t[:, k % 9][h] if not torch.is_tensor(s) else t[h, k % 9])
    ),
    "embedding": lambda t: (
        lambda s, b, h, q, k: (
            s + (functional.embedding(k % 9, t.T)[h] if not torch.is_tensor(s) else t[h, k % 9])
        )
    ),
    "like": lambda t: (
        lambda s, b, h, q, k: torch.where(
            b.new_ones((), dtype=torch.bool) & (k > q), torch.full_like(s, -math.inf), s
        )
    ),
    "rounded": lambda t: (
        lambda s, b, h, q, k: s + (k * 0.375 + 300).to(torch.bfloat16).to(s.dtype) - 300
    ),
    "beyond flash": lambda t: (
        lambda s, b, h, q, k: (
            torch.atan2(s, t[h, 0])
            + functional.gelu(s, approximate="tanh")
            + functional.elu(s, 0.5)
        )
    ),
    "floored": lambda t: (
        lambda s, b, h, q, k: (
            s + t[h, k % 9] // 0.25 if not torch.is_tensor(s) else s + (t[h, k % 9] / 0.25).floor()
        )
    ),
    "unpacked": lambda t: (
        lambda s, b, h, q, k: s * (t.sum(1)[h] if torch.is_tensor(s) else sum(t[h]))
    ),
    "no score": lambda t: lambda s, b, h, q, k: t[h, k % 9],
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", SPELLINGS)
def test_ways_to_write_one(name, compiled):
    torch.compiler.reset()
    qkv, table = inputs()
    call = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    score_reference.assert_matches(call, SPELLINGS[name], qkv, [table])


@anywhere
@pytest.mark.parametrize("bias_type", ["pre_scale_bias", "post_scale_bias"])
def test_it_comes_after_softcap_and_before_bias_window_and_sink(target, bias_type, monkeypatch):
    monkeypatch.setitem(tiling.BUDGET, "cpu", 2000)  # several blocks
    qkv, table = inputs(target, 40)
    bias, sink = torch.randn(2, 1, 40, 40).to(qkv[0]), torch.randn(4).to(table)
    distance = torch.arange(40)[:, None] - torch.arange(40)

    def call(q, k, v, score_fn):
        biases = {"core_attention_bias_type": bias_type, "core_attention_bias": bias}
        return attend(
            q, k, v, score_fn, window_size=(9, 2), softcap=2.0, softmax_offset=sink, **biases
        )

    score_reference.assert_matches(
        call,
        relative,
        qkv,
        [table],
        visible=((distance <= 9) & (distance >= -2)).to(target.device),
        softcap=2.0,
        bias=bias.double() * (qkv[0].shape[3] ** -0.5 if "pre" in bias_type else 1),
        sink=sink.double(),
    )


@anywhere
def test_packed_positions_count_within_each_sequence(target):
    qkv, table = inputs(target)
    lengths = torch.tensor([12, 7], device=target.device)
    real = torch.arange(12, device=target.device) < lengths[:, None]
    ends = functional.pad(lengths.cumsum(0), (1, 0))

    def call(q, k, v, score_fn):
        packing = {"qkv_format": "thd", "cu_seqlens_q": ends, "cu_seqlens_kv": ends}
        out = attend(q[real], k[real], v[real], score_fn, attn_mask_type="padding", **packing)
        return out.new_zeros(2, 12, out.shape[1]).index_put((real,), out)

    visible = real[:, None, :, None] & real[:, None, None]
    score_reference.assert_matches(call, relative, qkv, [table], visible=visible)


@anywhere
def test_dropout_drops_the_scores_that_it_would_beside_a_bias(target):
    (q, k, v), table = inputs(target)
    bias = table[None, :, None, :1] * torch.arange(12, device=target.device)
    torch.manual_seed(1)
    out = attend(q, k, v, lambda s, b, h, q, k: s + table[h, 0] * k, attention_dropout=0.4)
    torch.manual_seed(1)
    biases = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
    expected = attend(q, k, v, None, attention_dropout=0.4, backend="unfused", **biases)
    assert (out - expected).norm() < (0.01 if target.is_gpu else 1e-6) * expected.norm()


@anywhere
def test_hidden_scores_may_be_undefined_and_indices_stay_inside(target):
    qkv, table = inputs(target)

    def wild(t):
        def score_fn(s, b, h, q, k):
            if torch.is_tensor(s):  # the reference must do without the liberties
                near = (q - k).clamp(min=0) + 1
                return (
                    s * (near * t[h, 0].abs()).double().sqrt()
                    + 6 // near
                    + t[h, (9 * k - 30).clamp(-9, 8)]
                )
            return s * ((q - k + 1) * t[h, 0].abs()).sqrt() + 6 // (q - k + 1) + t[h, 9 * k - 30]

        return score_fn

    def call(q, k, v, score_fn):
        return attend(q, k, v, score_fn, attn_mask_type="causal")

    visible = torch.ones(12, 12, dtype=torch.bool, device=target.device).tril()
    score_reference.assert_matches(call, wild, qkv, [table], visible=visible)


@anywhere
def test_a_row_with_no_finite_score_gives_zeros(target):
    qkv, _ = inputs(target)
    out = attend(*qkv, lambda s, b, h, q, k: torch.where(q == 3, -math.inf, s))
    gradients = torch.autograd.grad(out.sum(), qkv)
    assert not out[:, 3].any() and out[:, 4].all() and not gradients[0][:, 3].any()
    assert all(each.isfinite().all() for each in gradients)


@anywhere
@pytest.mark.parametrize("compiled", [False, True])
def test_new_numbers_tensors_and_lengths_are_seen(target, compiled):
    torch.compiler.reset()
    state = {}

    def score_fn(s, b, h, q, k):
        return s * state["temperature"] + state["table"][h, (k + state["shift"]) % 9]

    def make(table):
        state["table"] = table
        return score_fn

    call = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    for step in range(4):
        qkv, table = inputs(target, 10 + step)
        state.update(temperature=0.5 + step / 4, shift=2 + step)
        score_reference.assert_matches(call, make, qkv, [table + step])


@anywhere
def test_inductor_with_a_function_made_inside_the_graph(target):
    qkv, table = inputs(target)
    module = te_attn.DotProductAttention(4, qkv[0].shape[3], **FULL)

    def layer(q, k, v, table):
        return module(q, k, v, score_fn=relative(table * q.shape[1] / 12)).sin()

    results = [each(*qkv, table) for each in (layer, torch.compile(layer, fullgraph=True))]
    eager, compiled = ((x, torch.autograd.grad(x.sum(), (*qkv, table))) for x in results)
    torch.testing.assert_close(
        compiled, eager, **{"atol": 0.03, "rtol": 0.02} if target.is_gpu else {}
    )


def test_exported_program_holds_the_function_and_trains_its_parameter(tmp_path):
    qkv, table = inputs()

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(table.detach())

        def forward(self, q, k, v):
            return attend(q, k, v, relative(self.table))

    with torch.no_grad():
        torch.export.save(torch.export.export(Layer(), tuple(qkv)), tmp_path / "layer.pt2")
    layers = Layer(), torch.export.load(tmp_path / "layer.pt2").module()
    torch.testing.assert_close(*(torch.autograd.grad(x(*qkv).sum(), x.table) for x in layers))


@anywhere
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(target, reentrant):
    qkv, table = inputs(target)

    def gradients(run):
        leaves = [x.detach().requires_grad_() for x in (*qkv, table)]
        run(lambda *qkv: attend(*qkv, relative(leaves[3])).sin(), *leaves[:3]).sum().backward()
        return [x.grad for x in leaves]

    found = gradients(lambda *given: checkpoint(*given, use_reentrant=reentrant))
    torch.testing.assert_close(found, gradients(lambda f, *qkv: f(*qkv)), atol=1e-4, rtol=0.01)


@targets.on([targets.AUTO_GPU, targets.UNFUSED_GPU])
def test_cuda_graph_reads_the_captured_tensor_anew(target):
    qkv, table = inputs(target, 100)

    def step():
        out = attend(*qkv, relative(table))
        return out.detach(), *torch.autograd.grad(out.square().sum(), (*qkv, table))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with target.active(), torch.cuda.stream(stream):
        torch.cuda.synchronize()
        step()
        with torch.cuda.graph(graph, stream=stream):
            replayed = step()
        table.detach().neg_()
        graph.replay()
        torch.testing.assert_close(replayed, step(), atol=1e-3, rtol=0.01)


@anywhere
@pytest.mark.parametrize("is_paged", [False, True])
@torch.no_grad()
def test_new_tokens_have_their_positions_in_the_cached_sequence(target, is_paged):
    (q, k, v), table = inputs(target)
    size, paging = q.shape[3], {"is_paged": True, "total_num_pages": 2, "page_size": 16}
    cache = te_attn.InferenceParams(2, 16, 4, size, q.dtype, **paging if is_paged else {})
    cache.allocate_memory(1)
    module = te_attn.DotProductAttention(4, size, qkv_format="bshd")
    expected = module(q, k, v, score_fn=relative(table))
    as_mask = {"attn_mask_type": "arbitrary", "attention_mask": q.new_ones(3, 3).triu(1).bool()}
    for start, stop, keywords in ((0, 6, {}), (6, 7, {}), (7, 9, {}), (9, 12, as_mask)):
        cache.pre_step(dict.fromkeys((0, 1), stop - start))
        new = (x[:, start:stop] for x in (q, k, v))
        out = module(*new, inference_params=cache, score_fn=relative(table), **keywords)
        error = (out - expected[:, start:stop]).norm() / out.norm()
        assert error < (0.01 if target.is_gpu else 1e-12)


def test_second_derivatives_and_torch_func():
    qkv, table = inputs(seq=3)
    q, k, v = (x[:1, :, :, :2].detach().requires_grad_() for x in qkv)

    def call(q, table):
        return attend(q, k, v, relative(table), attn_mask_type="causal")

    assert torch.autograd.gradgradcheck(call, (q, table), fast_mode=True)
    found = torch.func.grad(lambda table: call(q, table).square().sum())(table)
    torch.testing.assert_close(found, torch.autograd.grad(call(q, table).square().sum(), table)[0])


def test_memory_does_not_grow_with_the_square_of_the_length():
    qkv, table = inputs(seq=1024)
    with torch.profiler.profile(profile_memory=True) as profile:
        attend(*qkv, relative(table), window_size=(64, 64)).sum().backward()
    all_scores = 2 * 4 * 1024 * 1024 * 8
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < all_scores / 16


def test_the_selection_says_why_it_fell_back():
    (qkv, table), module = inputs(), te_attn.DotProductAttention(4, 8, **FULL)
    module(*(x.float() for x in qkv), score_fn=relative(table))
    assert module.last_selection.backend == "unfused"
    assert "score" in " ".join(module.last_selection.refusals["flash"])


TABLE, MANY = torch.ones(4, 9), torch.ones(9, 4).unbind()


@pytest.mark.parametrize(
    ("score_fn", "error", "message"),
    [
        (lambda s, b, h, q, k: s if q > k else -s, TypeError, "branches on a value"),
        (lambda s, b, h, q, k: s * (q > 1 and k > 1), TypeError, "branches on a value"),
        (lambda s, b, h, q, k: s + math.log(k), TypeError, "takes it for a Python number"),
        (lambda s, b, h, q, k: s + [1, 2, 3, 4][h], TypeError, "takes it for a Python number"),
        (lambda s, b, h, q, k: s + h.item(), TypeError, "takes it for a Python number"),
        (lambda s, b, h, q, k: s + TABLE[h], ValueError, r"a tensor of shape \[9\]"),
        (lambda s, b, h, q, k: TABLE, ValueError, r"returns, a tensor of shape \[4, 9\]"),
        (lambda s, b, h, q, k: (s, s), TypeError, "returns a tuple"),
        (lambda s, b, h, q, k: None, TypeError, "returns None"),
        (lambda s, b, h, q, k: q >= k, TypeError, "returns a boolean"),
        (lambda s, b, h, q, k: s + TABLE[h, s], TypeError, "integer indices"),
        (lambda s, b, h, q, k: s + TABLE[h, q, k], IndexError, "has 3 indices"),
        (lambda s, b, h, q, k: s + TABLE[:0][h, k], ValueError, "not empty"),
        (lambda s, b, h, q, k: s + TABLE.to("meta")[h, k], ValueError, "reads is on meta"),
        (lambda s, b, h, q, k: s + sum(x[h] for x in MANY), ValueError, "over 8 tensors"),
        (lambda s, b, h, q, k: sum(s), TypeError, "iterates over one number"),
        (lambda s, b, h, q, k: s.softmax(0), TypeError, "calls softmax"),
        (lambda s, b, h, q, k: s - s.max(), TypeError, "reduces with max"),
        (lambda s, b, h, q, k: torch.stack([s, s]), TypeError, "calls stack"),
        (lambda s, b, h, q, k: s + torch.rand_like(s), TypeError, "calls rand_like"),
        (lambda s, b, h, q, k: functional.dropout(s), TypeError, "calls dropout"),
        (lambda s, b, h, q, k: s.add_(1), TypeError, "calls add_"),
        (lambda s, b, h, q, k: (functional.relu(s, inplace=True), s)[1], TypeError, "in place"),
        ("relative", TypeError, "score_fn is 'relative'"),
    ],
)
def test_an_error_names_the_cause(score_fn, error, message):
    with pytest.raises(error, match=message):
        attend(*inputs()[0], score_fn)
