"""A backend written against release 0.1.0 is still chosen, and gets the tensors that it expects."""

import pytest
import torch
import usages

import te_attn
from te_attn.backends import Backend, Device, Gradients, Inputs, Outputs, PlanError, Problem, Rows


def is_supported(problem, device):
    assert isinstance(problem, Problem) and isinstance(device, Device) and device.kind == "cpu"
    unsupported = {
        "thd or pages": {problem.q_format, problem.kv_format} & {"thd", "paged"},
        "ALiBi": problem.bias_type == "alibi",
        "padding masks": problem.padding == "mask",
        "bands": problem.window != (-1, -1),
        "dropout": problem.dropout,
        "shards": problem.has_offsets,
        "other dtypes": problem.dtype != "float32",
    }
    return ", ".join(name for name, is_used in unsupported.items() if is_used) or None


def compute(problem, inputs):
    """The output, the log-sum-exp and each row's largest score. Every row must see a key."""
    k, v = (t.repeat_interleave(problem.heads // problem.kv_heads, 2) for t in (inputs.k, inputs.v))
    scores = problem.scale * torch.einsum("bqhd,bkhd->bhqk", inputs.q, k)
    if problem.softcap:
        scores = problem.softcap * (scores / problem.softcap).tanh()
    if problem.has_bias_tensor:
        scores = scores + problem.bias_scale * inputs.bias
    if inputs.mask is not None:
        scores = scores.masked_fill(inputs.mask, -torch.inf)
    assert isinstance(inputs.kv_rows, Rows)
    if inputs.kv_rows.cu_seqlens is not None:
        lengths = inputs.kv_rows.cu_seqlens.diff()[:, None, None, None]
        scores = scores.masked_fill(torch.arange(problem.seq_kv) >= lengths, -torch.inf)
    lse = scores.logsumexp(-1)
    if problem.has_sink:
        lse = lse.logaddexp(inputs.sink[:, None])
    out = torch.einsum("bhqk,bkhd->bqhd", (scores - lse[..., None]).exp(), v)
    return out, lse, scores.amax(-1)


class Released(Backend):
    name = "released"
    rules = (is_supported,)

    def __init__(self):
        self.passes, self.can_plan = [], True

    def forward(self, problem, inputs, outputs):
        assert isinstance(inputs, Inputs) and isinstance(outputs, Outputs)
        if not self.can_plan:
            raise PlanError("no plan today")
        self.passes.append("forward")
        out, lse, row_max = compute(problem, inputs)
        outputs.out.copy_(out)
        outputs.lse.copy_(lse)
        if problem.has_bias_tensor:  # the release asked for it then alone
            outputs.lse_residual.zero_()
        if problem.returns_max_logit:
            outputs.row_max.copy_(row_max)

    def backward(self, problem, inputs, outputs, dout, dlse, gradients):
        assert isinstance(gradients, Gradients)
        self.passes.append("backward")
        out, lse, _ = compute(problem, inputs)
        torch.testing.assert_close((outputs.out, outputs.lse), (out, lse))
        wanted = dict(zip(("q", "k", "v", "bias", "sink"), gradients, strict=True))
        wanted = {name: target for name, target in wanted.items() if target is not None}
        leaves = {name: getattr(inputs, name).detach().requires_grad_() for name in wanted}
        with torch.enable_grad():
            out, lse, _ = compute(problem, inputs._replace(**leaves))
            loss = (out * dout).sum() + (0 if dlse is None else (lse * dlse).sum())
        found = torch.autograd.grad(loss, list(leaves.values()))
        for target, gradient in zip(wanted.values(), found, strict=True):
            target.copy_(gradient)


@pytest.fixture
def backend():
    te_attn.backends.register(backend := Released())
    yield backend
    te_attn.backends.unregister(backend.name)


def plain(q, k, v):
    return [te_attn.attention(q, k, v, attn_mask_type="no_mask")]


def padded(q, k, v):
    settings = {"attn_mask_type": "padding", "attention_type": "cross", "softcap": 2.0}
    lengths = torch.tensor([0, 6, 9], dtype=torch.int32)
    return te_attn.attention(q, k, v, cu_seqlens_kv=lengths, return_max_logit=True, **settings)


CALLS = {
    "plain": (plain, usages.qkv(6, 2)),
    "padded": (padded, usages.qkv(6, 2)),
    "masked": (usages.Masked(), usages.program_inputs("masked")),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_runs_both_passes_of_every_call_that_it_accepts(backend, name):
    function, inputs = CALLS[name]
    with te_attn.use_backend("unfused"):
        expected = usages.with_gradients(function, *inputs)
    for _ in range(2):
        torch.testing.assert_close(usages.with_gradients(function, *inputs), expected)
    assert backend.passes == ["forward", "backward"] * 2


def test_it_runs_inside_a_compiled_graph(backend):
    compiled, inputs = torch.compile(plain, fullgraph=True, backend="aot_eager"), usages.qkv(6, 2)
    with te_attn.use_backend("unfused"):
        expected = plain(*inputs)
    torch.testing.assert_close(compiled(*inputs), expected)
    assert backend.passes == ["forward"]


def test_its_refusal_is_reported(backend):
    with pytest.raises(te_attn.NoBackendError) as caught:
        te_attn.attention(*usages.qkv(6, 2), backend="released")
    assert caught.value.refusals["released"] == ["bands"]


def test_a_failed_plan_hands_the_call_on(backend):
    backend.can_plan, inputs = False, usages.qkv(7, 2)
    with pytest.warns(UserWarning, match="no plan today"):
        out = plain(*inputs)
    with te_attn.use_backend("unfused"):
        torch.testing.assert_close(out, plain(*inputs))
