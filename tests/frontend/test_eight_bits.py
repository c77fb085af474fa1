"""e4m3 inputs on any backend, and the ways to permit 8-bit products."""

import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import CheckpointError, checkpoint

import te_attn
from harness import targets
from te_attn._torch.backends.unfused import UnfusedBackend
from te_attn.integrations import flash_attn, flash_attn_3

E4M3 = torch.float8_e4m3fn
DESCALES = ("q_descale", "k_descale", "v_descale")


class Wide(UnfusedBackend):
    """Knows nothing of 8 bits, as a backend of the first release."""

    name, features = "wide", te_attn.backends.Backend.features
    reads_e4m3 = te_attn.backends.Backend.reads_e4m3

    def forward(self, problem, inputs, outputs):
        assert inputs.q.dtype == inputs.k.dtype == inputs.v.dtype == outputs.out.dtype
        assert not problem.e4m3 and not problem.fp8
        super().forward(problem, inputs, outputs)


@pytest.fixture
def wide():
    te_attn.backends.register(Wide())
    yield
    te_attn.backends.unregister("wide")


def quantised(*shape, device="cpu"):
    """Stored values, descales [3, 2] for each of q, k and v, and the values that they stand for."""
    torch.manual_seed(0)
    stored = [(40 * torch.randn(*shape, heads, 16, device=device)).to(E4M3) for heads in (4, 2, 2)]
    descales = (torch.rand(3, 3, 2, device=device) + 0.5) / 40
    real = [
        x.double() * descale.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, descale in zip(stored, descales, strict=True)
    ]
    return stored, dict(zip(DESCALES, descales, strict=True)), real


def expected_of(real):
    return te_attn.attention(*real, qkv_format="bshd", backend="unfused")


def assert_within(out, expected, bound=0.01):
    assert (out.double().view_as(expected) - expected).norm() < bound * expected.norm()


@pytest.mark.parametrize("tensor_format", ["bshd", "sbhd", "thd"])
@pytest.mark.parametrize("q_dtype", [E4M3, torch.float16, torch.float32])
def test_inputs_are_widened_for_a_backend_that_does_not_read_them(wide, tensor_format, q_dtype):
    stored, keywords, real = quantised(3, 20)
    if q_dtype != E4M3:
        stored[0], keywords["q_descale"] = real[0].to(q_dtype), None
    if tensor_format == "thd":
        lengths = torch.tensor([0, 20, 40, 60])
        keywords.update(
            attn_mask_type="padding_causal", cu_seqlens_q=lengths, cu_seqlens_kv=lengths
        )
    arrange = {
        "bshd": lambda x: x,
        "sbhd": lambda x: x.transpose(0, 1),
        "thd": lambda x: x.flatten(0, 1),
    }
    for _ in range(2):
        out = te_attn.attention(
            *map(arrange[tensor_format], stored), qkv_format=tensor_format, **keywords
        )
        assert out.dtype == (torch.bfloat16 if q_dtype == E4M3 else q_dtype)
        assert_within(out, arrange[tensor_format](expected_of(real)))


@targets.on([targets.FLASH_CPU, targets.SM90])
@pytest.mark.parametrize("compiled", [False, True])
def test_packed_inputs_and_a_descale_for_the_whole_tensor(target, compiled):
    qkv = (40 * torch.randn(2, 30, 3, 2, 64, device=target.device)).to(E4M3)
    descale = torch.tensor(0.025, device=target.device)

    def attend(qkv):
        return te_attn.attention(
            qkv_layer=qkv, qkv_format="bshd", **dict.fromkeys(DESCALES, descale)
        )

    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    assert_within(attend(qkv), expected_of((qkv.double() * descale).unbind(2)), 0.03)


def test_sequences_that_share_pages_have_their_own_descales(wide):
    (q, k, v), descales, _ = quantised(3, 8)
    pages = [torch.cat([x, x]).view(12, 4, 2, 16) for x in (k, v)]
    table, ends = torch.tensor([[0, 1], [0, 3], [4, 1]]), torch.tensor([0, 8, 16, 24])
    rows = [q, *(x.double()[table].flatten(1, 2) for x in pages)]
    real = [
        x.double() * descale.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, descale in zip(rows, descales.values(), strict=True)
    ]
    out = flash_attn.flash_attn_varlen_func(
        q.flatten(0, 1), *pages, ends, ends, 8, 8, causal=True, block_table=table, **descales
    )
    assert_within(out, expected_of(real))


def test_flash_attention_3_reads_descales_only_beside_e4m3():
    stored, descales, real = quantised(3, 20)
    out = torch.empty(3, 20, 4, 16, dtype=torch.bfloat16)
    assert flash_attn_3.flash_attn_func(*stored, causal=True, out=out, **descales) is out
    assert_within(out, expected_of(real))
    assert_within(flash_attn_3.flash_attn_func(*real, causal=True, **descales), expected_of(real))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key_layer": torch.zeros(3, 5, 2, 16)}, TypeError, "key_layer is torch.float32"),
        ({"query_layer": torch.zeros(3, 5, 4, 16)}, ValueError, "q_descale is given for an input"),
        ({"k_descale": torch.ones(3, 4)}, ValueError, r"k_descale has shape \[3, 4\]"),
        ({"k_descale": torch.ones(1, 3, 2)}, ValueError, "k_descale has shape"),
        ({"v_descale": 0.5}, TypeError, "v_descale is of type float"),
        ({"v_descale": torch.tensor(1)}, TypeError, "v_descale is torch.int64"),
        ({"softmax_offset": torch.ones(4, requires_grad=True)}, ValueError, "no derivatives"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    stored, descales, _ = quantised(3, 5)
    named = dict(zip(("query_layer", "key_layer", "value_layer"), stored, strict=True))
    with pytest.raises(error, match=message):
        te_attn.attention(qkv_format="bshd", **named | descales | change)


def selection(module, call=None):
    (module if call is None else call)(*torch.randn(3, 5, 2, 4, 8))
    return module.last_selection


def test_fp8_only_permits_and_the_selection_says_why_it_was_not_used(wide):
    module, qkv = te_attn.DotProductAttention(4, 8, fp8=True), torch.randn(3, 5, 2, 4, 8)
    assert torch.equal(module(*qkv, bf16_backward=True), te_attn.attention(*qkv))
    found = module.last_selection
    assert found.backend == "wide" and not found.uses_fp8 and found.why_16_bits in str(found)
    with pytest.raises(ValueError, match=r"^fp8_output is set"):
        module(*qkv, fp8_output=True)
    module.fp8 = False
    module(*qkv, fp8_output=True)
    assert module.last_selection.why_16_bits is None and not module.last_selection.uses_fp8


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_nests_reads_recipes_and_keeps_to_its_thread(compiled):
    torch.compiler.reset()
    module = te_attn.DotProductAttention(4, 8)
    call = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module

    def is_permitted():
        return selection(module, call).problem.fp8

    assert not is_permitted()
    with te_attn.autocast():
        assert is_permitted()
        with te_attn.autocast(False):
            assert not is_permitted()
        with te_attn.autocast(recipe=SimpleNamespace(fp8_dpa=False, fp8_mha=False)):
            assert not is_permitted()
        with te_attn.autocast(recipe=SimpleNamespace(fp8_mha=True)):
            assert is_permitted()
        thread = threading.Thread(target=selection, args=(module,))
        thread.start()
        thread.join()
        assert not module.last_selection.problem.fp8 and is_permitted()
    assert not is_permitted()
    with pytest.raises(TypeError, match="recipe is 'hybrid'"), te_attn.autocast(True, "hybrid"):
        pass


def test_transformer_engines_autocast_permits_it_by_its_recipe(monkeypatch):
    state, module = SimpleNamespace(fp8_dpa=True, is_on=True), te_attn.DotProductAttention(4, 8)
    manager = SimpleNamespace(is_fp8_enabled=lambda: state.is_on, get_fp8_recipe=lambda: state)
    quantization = SimpleNamespace(FP8GlobalStateManager=manager)
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch.quantization", quantization)
    assert selection(module).problem.fp8
    with te_attn.autocast(False):
        assert not selection(module).problem.fp8
    for state.fp8_dpa, state.is_on in ((True, False), (False, True)):
        assert not selection(module).problem.fp8


def test_a_rerun_in_other_bits_than_the_first_run_is_an_error(wide, monkeypatch):
    monkeypatch.setattr(Wide, "why_16_bits", lambda *_: None)
    monkeypatch.setattr(Wide, "forward", UnfusedBackend.forward)
    qkv = torch.randn(3, 5, 2, 4, 8, requires_grad=True)
    with te_attn.autocast():
        out = checkpoint(te_attn.attention, *qkv, use_reentrant=False)
    with pytest.raises(CheckpointError):
        out.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_reruns_a_module_as_it_first_ran(reentrant):
    module, seen = te_attn.DotProductAttention(4, 8), []

    def layer(qkv):
        out = module(*qkv)
        seen.append(module.last_selection.problem.fp8)
        return out.sin()

    with te_attn.autocast():
        out = checkpoint(
            layer, torch.randn(3, 5, 2, 4, 8, requires_grad=True), use_reentrant=reentrant
        )
    out.sum().backward()
    assert seen == [True, True] and not selection(module).problem.fp8
