"""CoreAttention inside Megatron-Core's own attention layers, against its local attention."""

import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that Transformer Engine and Apex are missing
    pytest.importorskip("megatron.core")

from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

import te_attn
from te_attn.integrations.megatron import CoreAttention

pytestmark = pytest.mark.filterwarnings("ignore:attention_mask is not read", "ignore:::megatron")
LENGTH = 40


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    yield
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


@pytest.fixture
def layer(device, dtype, monkeypatch):
    """Builds attention layers that all have the same weights."""
    # Megatron's local attention puts its scratch on the current GPU, and forks its generator.
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    parallel_state.get_global_memory_buffer().buffer.clear()
    monkeypatch.setattr(tensor_parallel.get_cuda_rng_tracker(), "fork", nullcontext)

    def build(core, mask_type=AttnMaskType.causal, **changes):
        config = TransformerConfig(
            num_layers=1,
            hidden_size=128,
            num_attention_heads=4,
            num_query_groups=2,
            use_cpu_initialization=True,
            init_method_std=0.1,
            params_dtype=dtype,
            **{"attention_dropout": 0.0, **changes},
        )
        parts = SelfAttentionSubmodules(
            linear_qkv=tensor_parallel.ColumnParallelLinear,
            core_attention=core,
            linear_proj=tensor_parallel.RowParallelLinear,
        )
        torch.manual_seed(0)
        built = SelfAttention(config, parts, layer_number=1, attn_mask_type=mask_type)
        for parameter in built.parameters():
            parameter.data.copy_(torch.randn(parameter.shape) / 10)
        return built.to(device)

    return build


@pytest.fixture
def hidden(device, dtype):
    return torch.randn(LENGTH, 2, 128, device=device, dtype=dtype)


def band(device, left=LENGTH):
    """A causal mask as Megatron's data loaders give it: True hides."""
    visible = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=device)
    return ~visible.tril().triu(-left)


def training_step(layer, hidden, mask, **others):
    hidden = hidden.clone().requires_grad_()
    out, _ = layer(hidden, mask, **others)
    out.float().square().sum().backward()
    weights = (layer.linear_qkv.weight, *layer.core_attention.parameters())
    return out, hidden.grad, *(weight.grad for weight in weights)


@pytest.fixture
def assert_steps_agree(assert_near, problems):
    def compare(ours, local):
        for actual, expected in zip(ours, local, strict=True):
            assert_near(actual, expected)
        assert problems

    return compare


@pytest.mark.parametrize(
    "changes",
    [{}, {"softmax_scale": 0.1}, {"softmax_type": "off-by-one"}, {"softmax_type": "learnable"}],
    ids=["plain", "scale", "off_by_one", "learnable"],
)
def test_causal(changes, layer, hidden, device, assert_steps_agree):
    ours, local = layer(CoreAttention, **changes), layer(DotProductAttention, **changes)
    ours.load_state_dict(local.state_dict())
    assert_steps_agree(*(training_step(each, hidden, band(device)) for each in (ours, local)))
    assert ours.core_attention.last_selection.problem.mask_type == "causal"


def test_window(layer, hidden, device, assert_steps_agree):
    ours = layer(CoreAttention, window_size=(7, 0))
    expected = training_step(layer(DotProductAttention), hidden, band(device, 7))
    assert_steps_agree(training_step(ours, hidden, None), expected)

    q, k, v = hidden.view(LENGTH, 1, 8, 32).split([4, 2, 2], dim=2)
    step = ours.core_attention(q[-1:], k, v, None, AttnMaskType.no_mask)
    assert_steps_agree([step], [ours.core_attention(q, k, v, None)[-1:]])


@pytest.mark.parametrize("rows", [1, LENGTH])
def test_padding(rows, layer, hidden, device, assert_near):
    padding = torch.arange(LENGTH, device=device) >= torch.tensor([[LENGTH], [25]], device=device)
    mask = padding[:, None, None].expand(-1, -1, rows, -1)
    cores = (CoreAttention, DotProductAttention)
    assert_near(*(layer(core, AttnMaskType.padding)(hidden, mask)[0][~padding.T] for core in cores))


def test_packed_sequences(layer, hidden, device, assert_steps_agree):
    bounds = torch.tensor([0, 15, LENGTH], dtype=torch.int32, device=device)
    packing = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=25, max_seqlen_kv=25)
    mask = band(device)
    mask[..., 15:, :15] = True
    assert_steps_agree(
        training_step(layer(CoreAttention), hidden[:, :1], None, packed_seq_params=packing),
        training_step(layer(DotProductAttention), hidden[:, :1], mask),
    )


def test_bias_unequal_head_sizes_and_the_running_max_logit(layer, device, dtype, assert_near):
    config = layer(CoreAttention, log_max_attention_logit=True).config
    core = CoreAttention(config, 1, AttnMaskType.no_mask, "self", k_channels=48, v_channels=32)
    shapes = [(9, 1, 4, 48), (9, 1, 2, 48), (9, 1, 2, 32), (1, 4, 9, 9)]
    q, k, v, bias = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    out = core(q, k, v, None, attention_bias=bias)
    core(q * 0, k, v, None)

    k, v = (tensor.repeat_interleave(2, dim=2).float() for tensor in (k, v))
    scores = torch.einsum("qbhd,kbhd->bhqk", q.float(), k) / 48**0.5 + bias
    assert_near(out, torch.einsum("bhqk,kbhd->qbhd", scores.softmax(-1), v).flatten(2))
    assert_near(core.current_max_attn_logits, scores.amax((0, 2, 3)))


def test_a_learnable_sink_is_checkpointed_by_head(layer):
    core = layer(CoreAttention, softmax_type="learnable").core_attention
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    shards = core.sharded_state_dict("core.", metadata={"dp_cp_group": group})
    assert list(shards) == ["core.softmax_offset"]
    assert shards["core.softmax_offset"].global_shape == (4,)
    assert core.softmax_offset.tensor_model_parallel


def test_softcap(layer, hidden, assert_near):
    config = layer(CoreAttention).config
    config.attn_logit_softcapping = 0.5  # a field of newer releases
    qkv = hidden.view(LENGTH, 1, 8, 32).split([4, 2, 2], dim=2)
    out = CoreAttention(config, 1, AttnMaskType.causal, "self")(*qkv, None)
    assert_near(out, te_attn.attention(*qkv, softcap=0.5))


def test_a_batchs_context_group_holds_for_that_batch_alone(layer, hidden, device):
    core = layer(CoreAttention).core_attention
    core.cp_group = usual = parallel_state.get_context_parallel_group()
    bounds = torch.tensor([0, LENGTH], dtype=torch.int32, device=device)
    packing = PackedSeqParams("thd", bounds, bounds, local_cp_size=1, cp_group=usual)
    core(*hidden.view(LENGTH, 8, 32).split([4, 2, 2], dim=1), None, packed_seq_params=packing)
    assert core.cp_group is usual


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"deterministic_mode": True}, ValueError, "NVTE_ALLOW_NONDETERMINISTIC_ALGO=0"),
        (
            {"context_parallel_size": 2, "attention_cp_layout": "contiguous"},
            NotImplementedError,
            "load-balanced",
        ),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(changes, error, message):
    config = TransformerConfig(num_layers=1, hidden_size=128, num_attention_heads=4)
    vars(config).update(changes)
    with pytest.raises(error, match=message):
        CoreAttention(config, 1, AttnMaskType.causal, "self")


@pytest.mark.parametrize("name", ["fp8_dot_product_attention", "fp8_multi_head_attention"])
def test_the_config_permits_fp8_in_the_layers_that_have_it(name):
    config = TransformerConfig(num_layers=3, hidden_size=128, num_attention_heads=4, **{name: True})

    def permits(**changes):
        vars(config).update(changes)
        return [CoreAttention(config, n, AttnMaskType.causal, "self").fp8 for n in (1, 2, 3)]

    assert permits() == [False] * 3
    assert permits(fp8="hybrid") == [True] * 3
    assert permits(first_last_layers_bf16=True) == [False, True, False]
    assert permits(**{name: False}) == [False] * 3


def test_the_config_or_fixed_splits_ask_for_batch_invariance():
    config = TransformerConfig(num_layers=1, hidden_size=128, num_attention_heads=4)
    arguments = config, 1, AttnMaskType.causal, "self"
    assert not CoreAttention(*arguments).batch_invariant
    assert CoreAttention(*arguments, num_splits=1).batch_invariant
    config.batch_invariant_mode = True
    assert CoreAttention(*arguments).batch_invariant
