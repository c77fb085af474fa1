"""What the module adds to the function: its state, its checkpoints and tensor parallelism."""

import copy
import enum
import inspect
import io
import pickle
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import te_attn
from te_attn import DotProductAttention


@pytest.fixture
def qkv():
    torch.manual_seed(0)
    return torch.randn(3, 10, 2, 4, 8).unbind()


def positional(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD][1:]


def test_arguments_are_in_transformer_engines_order():
    constructor = """num_attention_heads kv_channels num_gqa_groups attention_dropout qkv_format
        attn_mask_type window_size bottom_right_diagonal softcap sequence_parallel tp_size
        get_rng_state_tracker tp_group layer_number attention_type cp_group cp_global_ranks
        cp_stream cp_comm_type softmax_scale softmax_type return_max_logit name"""
    forward = """query_layer key_layer value_layer attention_mask qkv_format cu_seqlens_q
        cu_seqlens_kv cu_seqlens_q_padded cu_seqlens_kv_padded max_seqlen_q max_seqlen_kv
        attn_mask_type window_size bottom_right_diagonal softcap checkpoint_core_attention
        core_attention_bias_type core_attention_bias alibi_slopes fast_zero_fill inference_params
        pad_between_seqs fp8_output bf16_backward num_splits score_mod score_mod_bprop
        score_mod_tensors score_mod_bprop_tensors qkv_layer kv_layer qkv_interleave_dim
        thd_attention_policies thd_attention_policy_dispatch"""
    assert positional(DotProductAttention.__init__) == constructor.split()
    assert positional(DotProductAttention.forward) == forward.split()


def test_every_public_name_resolves_after_a_bare_import():
    code = "import te_attn; [getattr(te_attn, name) for name in te_attn.__all__]"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(te_attn.__file__).parents[1])


@pytest.mark.parametrize("softcap", [1.5, 1.0, 2, 1, 0, 0.0, None], ids=repr)
@pytest.mark.parametrize("flag", [False, True])
def test_softcap_in_transformer_engines_positions(qkv, softcap, flag):
    before = (4, 8, None, 0.0, "sbhd", "causal", None, None)
    for module in (
        DotProductAttention(*before, softcap, flag, 1, None, None, 7),
        DotProductAttention(*before, softcap, sequence_parallel=flag, layer_number=7),
    ):
        assert (module.sequence_parallel, module.layer_number) == (flag, 7)
        assert torch.equal(module(*qkv), te_attn.attention(*qkv, softcap=softcap))

    module, before = DotProductAttention(4, 8, softcap=0.5), (*qkv, *[None] * 11)
    alibi = {"core_attention_bias_type": "alibi"}
    expected = te_attn.attention(*qkv, softcap=0.5 if softcap is None else softcap, **alibi)
    assert torch.equal(module(*before, softcap, flag, "alibi"), expected)
    assert torch.equal(module(*before, softcap, checkpoint_core_attention=flag, **alibi), expected)
    assert torch.equal(module(*qkv, softcap=softcap, **alibi), expected)
    assert module.softcap == 0.5


@pytest.mark.parametrize("softcap", [1.0, 30, 0.0])
def test_softcap_as_the_last_positional_argument(qkv, softcap):
    module = DotProductAttention(4, 8, None, 0.0, "sbhd", "causal", None, None, softcap)
    assert module.softcap == softcap and module.sequence_parallel is False
    out = DotProductAttention(4, 8, softcap=0.5)(*qkv, *[None] * 11, softcap)
    assert torch.equal(out, te_attn.attention(*qkv, softcap=softcap))


@pytest.mark.parametrize("later", [(2.0, False), (False, "no_bias")], ids=str)
def test_both_orders_compile_and_export(qkv, later):
    module, arguments = DotProductAttention(4, 8), (*qkv, *[None] * 11, *later)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(module, arguments).module()
    for traced in (compiled, exported):
        assert torch.equal(traced(*arguments), te_attn.attention(*qkv, softcap=later[0] or None))


@pytest.mark.parametrize("softcap", [-1.0, float("inf"), float("nan")])
def test_a_calls_softcap_is_checked(qkv, softcap):
    with pytest.raises(ValueError, match="softcap is"):
        DotProductAttention(4, 8)(*qkv, softcap=softcap)


def test_load_balancing_strategy():
    names = ("dual_chunk_swap", "no_load_balance")
    usual, experimental = enum.Enum("CPLoadBalancingStrategy", {n.upper(): n for n in names})
    module = DotProductAttention(4, 8)
    for strategy in (usual.value, usual):
        module.set_context_parallel_group(None, None, None, "a2a", strategy)
        assert module.load_balancing_strategy is strategy
    with pytest.raises(ValueError, match="load_balancing_strategy is 'no_load_balance'"):
        module.set_context_parallel_group(None, [0], None, load_balancing_strategy=experimental)
    assert (module.load_balancing_strategy, module.cp_comm_type) == (usual, "a2a")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_attention_heads", 0),
        ("kv_channels", (8, 8, 8)),
        ("kv_channels", 8.0),
        ("num_gqa_groups", 3),
        ("tp_size", 3),
        ("attention_dropout", 1.5),
        ("qkv_format", "bhsd"),
        ("attn_mask_type", "full"),
        ("window_size", (-5, 0)),
        ("get_rng_state_tracker", 1),
        ("softmax_type", "sparsemax"),
        ("softcap", -1),
        ("backend", "cudnn"),
    ],
)
def test_constructor_names_a_bad_argument(name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name}.* expected"):
        DotProductAttention(**{"num_attention_heads": 4, "kv_channels": 8, name: value})


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("kv_channels", {"kv_channels": (8, 16)}),
        ("num_gqa_groups", {"num_gqa_groups": 2}),
        ("num_attention_heads", {"num_attention_heads": 16, "num_gqa_groups": 8, "tp_size": 2}),
    ],
)
def test_tensors_must_fit_the_module(qkv, name, changes):
    with pytest.raises(ValueError, match=f"expected {name}"):
        DotProductAttention(**{"num_attention_heads": 4, "kv_channels": 8, **changes})(*qkv)


def test_call_overrides_the_constructor(qkv):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        out = DotProductAttention(4, 8)(*qkv, attn_mask_type="no_mask")
        assert torch.equal(out, te_attn.attention(*qkv, attn_mask_type="no_mask"))
        out = DotProductAttention(4, 8, window_size=[3, 0])(*qkv, attn_mask_type="no_mask")
        assert torch.equal(out, te_attn.attention(*qkv, window_size=(3, 0)))


def test_unread_mask_warns_once(qkv):
    module, mask = DotProductAttention(4, 8), torch.ones(1, 1, 10, 10, dtype=torch.bool)
    with pytest.warns(UserWarning, match="arbitrary") as caught:
        outs = [module(*qkv, mask) for _ in range(3)]
    assert [warning.filename for warning in caught] == [__file__]
    assert torch.equal(outs[0], module(*qkv))


def test_dropout_is_for_training(qkv):
    module = DotProductAttention(4, 8, attention_dropout=0.5)
    assert not torch.equal(module(*qkv), te_attn.attention(*qkv))
    before = torch.get_rng_state()
    assert torch.equal(module.eval()(*qkv), te_attn.attention(*qkv))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_draws_inside_the_trackers_fork(qkv, sequence_parallel):
    @contextmanager
    def fork():
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(7)
            yield

    module = DotProductAttention(
        *(4, 8),
        attention_dropout=0.5,
        sequence_parallel=sequence_parallel,
        get_rng_state_tracker=lambda: SimpleNamespace(fork=fork),
    )
    assert torch.equal(module(*qkv), module(*qkv)) != sequence_parallel


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast_casts_the_inputs_and_nothing_inside(qkv, device):
    q, k, v = (tensor.to(device) for tensor in qkv)
    module = DotProductAttention(4, 8, softmax_type="learnable", backend="unfused").to(device)
    with torch.autocast(device, torch.bfloat16):
        out = module(q.requires_grad_(), k.bfloat16(), v)
        out.sum().backward()
    assert torch.equal(out, module(q.bfloat16(), k.bfloat16(), v.bfloat16()))
    assert q.grad.dtype == module.softmax_offset.grad.dtype == torch.float32


def test_tensor_parallel_ranks_compute_their_share_of_the_whole(qkv, monkeypatch):
    """ALiBi's default slopes and the dropout pattern both follow the global head."""
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: group.size)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda group: group.rank)

    def run(module, heads):
        torch.manual_seed(1)
        return module(*(tensor[:, :, heads] for tensor in qkv), core_attention_bias_type="alibi")

    shares = []
    for rank in range(2):
        module = DotProductAttention(4, 8, attention_dropout=0.3, tp_size=2)
        with pytest.raises(RuntimeError, match="set_tensor_parallel_group"):
            run(module, slice(0, 2))
        module.set_tensor_parallel_group(SimpleNamespace(size=2, rank=rank))
        shares.append(run(module, slice(2 * rank, 2 * rank + 2)))
    whole = run(DotProductAttention(4, 8, attention_dropout=0.3), slice(None))
    torch.testing.assert_close(torch.cat(shares, -1), whole)


@pytest.mark.parametrize("softmax_type", ["vanilla", "off-by-one", "learnable"])
def test_state_dict_has_transformer_engines_keys(softmax_type):
    state = DotProductAttention(4, 8, tp_size=2, softmax_type=softmax_type).state_dict()
    extra = state.pop("_extra_state")
    assert (extra.dtype, extra.shape) == (torch.uint8, (0,))
    shapes = {name: tensor.shape for name, tensor in state.items()}
    assert shapes == ({"softmax_offset": (2,)} if softmax_type == "learnable" else {})


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"0._extra_state": None},
        {"0._extra_state": torch.empty(0, dtype=torch.uint8)},
        {"0._extra_state": torch.tensor(list(b"not to be unpickled"), dtype=torch.uint8)},
        {"0._extra_state": io.BytesIO(b"not to be unpickled")},
        {"0.fused_attention._extra_state": torch.empty(0, dtype=torch.uint8)},
    ],
)
def test_transformer_engines_checkpoints_load_strictly(extra):
    model = torch.nn.Sequential(DotProductAttention(4, 8, softmax_type="learnable"))
    state = {"0.softmax_offset": torch.arange(4.0), **extra}
    model.load_state_dict(state, strict=True)
    assert model[0].softmax_offset.tolist() == [0, 1, 2, 3]
    assert state.keys() == {"0.softmax_offset", *extra}
    with pytest.raises(RuntimeError, match="softmax_offset"):
        model.load_state_dict(extra, strict=True)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_copy_has_its_own_selection(qkv, clone):
    module = DotProductAttention(4, 8, softmax_type="learnable")
    out, selection = module(*qkv), module.last_selection
    twin = clone(module)
    assert twin.last_selection is None
    with te_attn.use_backend("unfused"):
        torch.testing.assert_close(twin(*qkv), out)
    assert module.last_selection is selection and "forced" in twin.last_selection.reason


def test_module_made_on_the_meta_device_can_be_materialised(qkv):
    with torch.device("meta"):
        module = DotProductAttention(4, 8, softmax_type="learnable")
    module.to_empty(device="cpu").reset_parameters()
    assert torch.equal(module(*qkv), DotProductAttention(4, 8, softmax_type="off-by-one")(*qkv))


@pytest.mark.parametrize(
    ("tensor_format", "shape", "axis", "layout"),
    [
        ("bshd", (2, 5, 3, 4, 8), -3, "bs3hd"),
        ("sbhd", (5, 2, 4, 3, 8), -2, "sbh3d"),
        ("bshd", (2, 5, 2, 4, 8), -3, "bshd_bs2hd"),
        ("sbhd", (5, 2, 4, 2, 8), -2, "sbhd_sbh2d"),
        ("bshd", (3, 2, 5, 4, 8), 0, "bshd_bshd_bshd"),
    ],
)
def test_layout_is_inferred(tensor_format, shape, axis, layout):
    module = DotProductAttention(4, 8, qkv_format=tensor_format)
    *q, k, v = torch.randn(shape).unbind(axis)
    module(*(q or [torch.randn(k.shape)]), k, v)
    assert module.last_selection.problem.layout == layout
