"""`sdpa.patch()`: torch's own layers, the calls that stay torch's, and undoing it."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as original

import te_attn
from te_attn.integrations import sdpa

pytestmark = pytest.mark.filterwarnings("error:te_attn left")

WIDTH, HEADS, LENGTH = 64, 4, 12


class SelfAttention(nn.Module):
    def __init__(self, heads=HEADS, bias=True):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, heads, bias=bias, batch_first=True)

    def forward(self, x, **masks):
        return self.attention(x, x, x, need_weights=False, **masks)[0]


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 32, 0.0, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def torch_state():
    return (
        functional.scaled_dot_product_attention,
        torch.backends.mha.get_fastpath_enabled(),
        torch.compiler.config.cache_key_tag,
    )


@pytest.fixture(autouse=True)
def leaves_torch_as_it_was():
    before = torch_state()
    yield
    assert torch_state() == before


@pytest.fixture
def q():
    return torch.randn(2, HEADS, LENGTH, 16)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("masking", ["none", "causal", "padding", "arbitrary"])
@pytest.mark.parametrize("make", [SelfAttention, encoder])
def test_torch_layers(make, masking, training, device, dtype, assert_near, problems):
    model = make().to(device, dtype).train(training)
    x = torch.randn(2, LENGTH, WIDTH, device=device, dtype=dtype, requires_grad=training)
    future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
    padding = future[[LENGTH - 1, 6]]
    mask, padding_mask = "mask", "src_key_padding_mask"
    if make is SelfAttention:
        mask, padding_mask = "attn_mask", "key_padding_mask"
    masks = {
        "none": {},
        "causal": {mask: future, "is_causal": True},
        "padding": {padding_mask: padding},
        "arbitrary": {mask: future.T},
    }[masking]
    dout = torch.randn_like(x)[~padding]

    @torch.set_grad_enabled(training)
    def step():
        out = model(x, **masks)[~padding]
        return out, *(torch.autograd.grad(out, x, dout) if training else ())

    expected = step()
    assert not problems
    with sdpa.patch():
        actual = step()
    assert len(problems) == (1 if make is SelfAttention else 2)
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)


class Direct(nn.Module):
    def forward(self, x):
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("make", [Direct, SelfAttention, encoder])
def test_a_compiled_model_follows_the_patch(make, training, problems):
    torch.compiler.reset()
    model = make().train(training)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    x = torch.randn(2, LENGTH, WIDTH, requires_grad=training)
    with torch.set_grad_enabled(training):
        expected = compiled(x)
        with sdpa.patch():
            torch.testing.assert_close(compiled(x), expected)
        assert problems
        problems.clear()
        torch.testing.assert_close(compiled(x), expected)
    assert not problems


def test_the_compilers_disk_cache_keeps_patched_graphs_apart(problems, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # One token of one head, with no bias, needs no C++ compiler.
    model, x = SelfAttention(1, bias=False).requires_grad_(False), torch.randn(1, 1, WIDTH)

    def compile_and_run():
        torch.compiler.reset()
        return torch.compile(model, fullgraph=True, options={"cpp.vec_isa_ok": False})(x)

    expected = compile_and_run()
    with sdpa.patch():
        torch.testing.assert_close(compile_and_run(), expected)
    assert len(problems) == 1


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_keeps_torch(problems):
    model, x = encoder(), torch.randn(2, LENGTH, WIDTH)
    with sdpa.patch():
        actual = torch.jit.script(model)(x)
    torch.testing.assert_close(actual, model(x))
    assert not problems


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_refused_call_goes_to_torch_with_one_warning(is_compiled, q, problems):
    def attend(q, v):
        return functional.scaled_dot_product_attention(q, q, v)

    if is_compiled:
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    no_values = q[..., :0]
    with sdpa.patch(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert attend(q, no_values).shape == no_values.shape
        torch.testing.assert_close(attend(q, q), original(q, q, q))
    (warning,) = (each for each in caught if "te_attn" in str(each.message))
    assert "head size of at least 1" in str(warning.message) and len(problems) == 1
    assert is_compiled or warning.filename == __file__


def test_a_call_that_no_backend_takes_keeps_its_causal_bias(q):
    bias, short = causal_lower_right(5, LENGTH), q[:, :, :5]
    expected = original(short, q, q, bias)
    with sdpa.patch(), te_attn.use_backend("fused"), pytest.warns(match="to torch: .*fused"):
        actual = functional.scaled_dot_product_attention(short, q, q, bias)
    torch.testing.assert_close(actual, expected)


def test_a_wrong_call_gets_torchs_error_and_no_warning(q):
    with sdpa.patch(), pytest.raises(RuntimeError, match="same dtype"):
        functional.scaled_dot_product_attention(q, q.double(), q)


def test_an_exception_undoes_it(q, problems):
    with pytest.raises(KeyError), sdpa.patch():
        imported_meanwhile = functional.scaled_dot_product_attention
        raise KeyError
    assert functional.scaled_dot_product_attention is original
    assert torch.equal(imported_meanwhile(q, q, q), original(q, q, q)) and not problems


def test_patches_may_be_undone_in_any_order_and_twice(q, problems):
    first, second = sdpa.patch(), sdpa.patch()
    first.undo()
    first.undo()
    functional.scaled_dot_product_attention(q, q, q)
    second.undo()
    functional.scaled_dot_product_attention(q, q, q)
    assert len(problems) == 1


def test_a_fast_path_that_was_off_stays_off():
    torch.backends.mha.set_fastpath_enabled(False)
    sdpa.patch().undo()
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(True)
    assert not was_enabled


def test_it_acts_on_other_threads(q, problems):
    with sdpa.patch(), ThreadPoolExecutor(1) as pool:
        pool.submit(Direct(), q).result()
    assert problems


def test_another_librarys_replacement_is_not_bypassed():
    with pytest.MonkeyPatch.context() as other:
        other.setattr(functional, "scaled_dot_product_attention", lambda *_: None)
        with pytest.raises(RuntimeError, match="has been replaced"):
            sdpa.patch()
