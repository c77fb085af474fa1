"""torch.compile, torch.export, fake tensors and the op's registration, on every backend."""

import io
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import te_attn
from harness import Call, Case, check, make_data, packed, targets
from harness.intercept import before_pass

every_backend = targets.on(targets.BACKENDS)
CLOSE = {"rtol": 2**-6, "atol": 2e-3}  # up to the order of atomic sums

CASES = {
    "inference": Case(1, 200, kv_heads=2, train=False),
    "plain": Case(64, 64, format="sbhd", mask_type="causal", kv_heads=2),
    "packed_qkv": Case(64, 64, packing="3hd", declared=True, window=(9, 3), bias_type="alibi"),
    "thd": packed((20, 45), gap=16, tail=3, packing="h2d", declared=True, lse=True),
    "padded": Case(24, 24, mask_type="padding", lengths_q=(24, 9), lengths_kv=(24, 9)).but(
        padding="left", softmax_type="learnable", max_logit=True, softcap=9.0
    ),
    "biased": Case(24, 40, mask_type="arbitrary", prepared=True, bias_type="post_scale_bias").but(
        bias_axes="1hqk", scale=0.2
    ),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def leaf(target, length=64):
    """q, k and v in one tensor."""
    shape = (3, 2, length, 4, 64)
    return torch.randn(shape, dtype=torch.bfloat16, device=target.device, requires_grad=True)


def results(function, qkv):
    out = function(*qkv)
    return out, torch.autograd.grad(out.float().square().sum(), qkv)[0]


def layer(**keywords):
    return te_attn.DotProductAttention(4, 64, qkv_format="bshd", **keywords)


@every_backend
def test_one_graph_serves_every_length(target):
    module, compiler = layer(), "inductor" if target.is_gpu else "aot_eager"
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=compiler)
    with target.active():
        results(compiled, leaf(target, 96))
        for length in (96, 64, 128):
            qkv = leaf(target, length)
            with torch.compiler.set_stance("fail_on_recompile"):
                got = results(compiled, qkv)
            assert module.last_selection.backend == target.backend
            assert module.last_selection.problem.seq_q == length
            torch.testing.assert_close(got, results(module, qkv), **CLOSE)


def test_one_graph_serves_every_packed_batch():
    compiled = torch.compile(te_attn.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    cases = [packed(lengths, dtype="fp32") for lengths in [(9, 20), (30, 5, 7), (3, 3, 11, 2, 8)]]
    check(cases[0], targets.AUTO_CPU, attention=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(cases[1:], targets.AUTO_CPU, attention=compiled)


@every_backend
@pytest.mark.parametrize("name", CASES)
def test_every_argument_compiles(target, name):
    compiled = torch.compile(te_attn.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    check(CASES[name], target, attention=compiled)


def test_overrides_act_on_a_compiled_module_without_recompiling(monkeypatch):
    targets.FLASH_CPU.require()
    counter, modules = CompileCounterWithBackend("aot_eager"), [layer(), layer()]
    compiled = [torch.compile(module, fullgraph=True, backend=counter) for module in modules]
    qkv = leaf(targets.FLASH_CPU)
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    compiled[0](*qkv)
    with te_attn.use_backend("flash"):
        compiled[1](*qkv)
    assert [module.last_selection.backend for module in modules] == ["unfused", "flash"]
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    with pytest.raises(te_attn.NoBackendError):
        compiled[0](*qkv)
    assert counter.frame_count == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensor_parallel_module_with_a_tracker_compiles(device, monkeypatch):
    """As Megatron sets it up."""
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda group: 1)
    generator = torch.cuda if device == "cuda" else torch
    state = generator.get_rng_state()

    @contextmanager
    def fork():
        outer = generator.get_rng_state()
        generator.set_rng_state(state)
        yield
        generator.set_rng_state(outer)

    tracker = SimpleNamespace(fork=fork)
    module = te_attn.DotProductAttention(
        8, 64, attention_dropout=0.3, tp_group=object(), get_rng_state_tracker=lambda: tracker
    )
    qkv = torch.randn(3, 16, 2, 4, 64, device=device).bfloat16().requires_grad_()
    compiled = torch.compile(module, backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(results(compiled, qkv), results(module, qkv), **CLOSE)


@pytest.mark.gpu
def test_default_slopes_may_first_be_needed_in_a_captured_graph():
    """No other test has this many heads, so their slopes are not kept yet."""

    def attend(qkv):
        return te_attn.attention(*-qkv, core_attention_bias_type="alibi", backend="flash")

    compiled = torch.compile(attend, mode="reduce-overhead", fullgraph=True)
    qkv = torch.randn(3, 64, 2, 13, 64, device="cuda").bfloat16()
    outs = [compiled(qkv).clone() for _ in range(4)]
    torch.testing.assert_close(outs, [attend(qkv)] * 4)


def test_warnings_do_not_break_the_graph():
    compiled = torch.compile(layer(), fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="attention_mask is not read"):
        compiled(*leaf(targets.AUTO_CPU), torch.zeros(64, 64, dtype=torch.bool))


@every_backend
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("saves", [False, True], ids=["recomputed", "saved"])
def test_selective_checkpointing(target, saves, compiles):
    module = layer(attention_dropout=0.2)
    saved = [torch.ops.te_attn.attention.default] if saves else []
    contexts = partial(create_selective_checkpoint_contexts, saved)

    def block(q, k, v):
        return module(q * 2, k, v) * 2

    def wrapped(*qkv):
        return checkpoint(block, *qkv, use_reentrant=False, context_fn=contexts)

    def run(function):
        torch.manual_seed(0)
        return results(function, qkv)

    if compiles:
        wrapped = torch.compile(wrapped, fullgraph=True, backend="aot_eager")
    with target.active():
        qkv = leaf(target)
        # By default a compiled checkpoint has a GPU generator of its own, so it drops other scores.
        with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
            torch.testing.assert_close(run(wrapped), run(block), **CLOSE)
        if compiles and target.is_gpu:
            torch.compiler.reset()
            out, gradient = (tensor.detach().float() for tensor in run(wrapped))
            # The output is linear in v, so these agree only if both passes drop alike.
            ratio = (gradient[2] * qkv[2]).sum() / (2 * out.square().sum())
            assert ratio.item() == pytest.approx(1, abs=0.01)


@every_backend
@pytest.mark.parametrize("strict", [False, True])
def test_exported_module_is_saved_loaded_and_trained_at_another_length(target, strict):
    target.require()
    module, length = layer(window_size=(20, 0)), torch.export.Dim("length", min=2, max=1 << 20)
    example = tuple(tensor.clone() for tensor in leaf(target, 96).detach())
    program = torch.export.export(module, example, dynamic_shapes=[{1: length}] * 3, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    with target.active():
        qkv = leaf(target)
        loaded = torch.export.load(file).module()
        torch.testing.assert_close(results(loaded, qkv), results(module, qkv), **CLOSE)


def test_exported_backward_keeps_the_backend_that_was_forced(monkeypatch):
    qkv = leaf(targets.AUTO_CPU)
    exported = torch.export.export(layer(), tuple(qkv.detach().clone())).module()
    with te_attn.use_backend("unfused"):
        out = exported(*qkv)
    before_pass(monkeypatch, "flash", "backward", lambda _: pytest.fail("flash ran"))
    assert torch.autograd.grad(out.sum(), qkv)[0].isfinite().all()


class OpArguments(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "te_attn" and "backward" not in function.name():
            self.seen = function, arguments
        return function(*arguments, **keywords or {})


@every_backend
@pytest.mark.parametrize("name", ["plain", "thd", "biased", "inference"])
def test_opcheck(target, name):
    case = CASES[name].but(garbage="0", lse=target.backend != "fused")
    with target.active():
        with OpArguments() as mode:
            Call(case, make_data(case, target.device)).raw()
        report = torch.library.opcheck(*mode.seen, **CLOSE)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_values_give_the_real_shapes(kind):
    def shapes(device):
        module = layer(softmax_type="learnable", attention_dropout=0.1, return_max_logit=True)
        qkv = torch.empty(2, 8, 3, 4, 64, dtype=torch.float16, device=device, requires_grad=True)
        mask = torch.zeros(2, 1, 1, 8, dtype=torch.bool, device=device)
        out, max_logit = module(
            qkv_layer=qkv,
            attention_mask=mask,
            attn_mask_type="padding",
            core_attention_bias_type="alibi",
        )
        gradients = torch.autograd.grad(out.sum(), (qkv, module.softmax_offset))
        return [(each.shape, each.stride(), each.dtype) for each in (out, max_logit, *gradients)]

    expected = shapes("cpu")
    with torch.device("meta") if kind == "meta" else FakeTensorMode():
        assert shapes("meta" if kind == "meta" else "cpu") == expected


def test_inputs_are_cast_for_autocast_inside_one_graph():
    torch.compiler.reset()
    qkv = torch.randn(3, 5, 2, 4, 8).unbind()
    compiled = torch.compile(te_attn.attention, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        out = compiled(*qkv)
        assert out.dtype == torch.bfloat16 and torch.equal(out, te_attn.attention(*qkv))
