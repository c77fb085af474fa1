"""`replace_attention` in Transformer Engine's own layers, against its own unfused attention.

Each check runs in a second process, where te_on_cpu.py has loaded the release from PyPI.
"""

import copy
import io
import pickle
import runpy
import subprocess
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from unittest.mock import Mock

import pytest
import te_on_cpu
import torch
from torch import nn

import te_attn
from harness.ranks import Ranks

pytestmark = pytest.mark.hub

WIDTH, HEADS, LENGTH = 64, 4, 12
PADDING = (torch.arange(LENGTH) >= torch.tensor([[LENGTH], [7]]))[:, None, None]

# The arguments of TransformerLayer, and of its forward.
LAYERS = {
    "causal": ({}, {}),
    "packed_projection": ({"fuse_qkv_params": True, "qkv_weight_interleaved": False}, {}),
    "grouped_window": ({"num_gqa_groups": 2, "window_size": (3, 0)}, {}),
    "padding": ({"self_attn_mask_type": "padding"}, {"attention_mask": PADDING}),
    "learnable_sink": ({"softmax_type": "learnable"}, {}),
    "off_by_one": ({"softmax_type": "off-by-one"}, {}),
    "softcap": ({"softcap": 0.5}, {}),
    "alibi": ({}, {"core_attention_bias_type": "alibi"}),
    "decoder": ({"layer_type": "decoder"}, {}),
}


@pytest.fixture(scope="module")
def beside_te(tmp_path_factory):
    """It cannot be a dependency: Megatron-Core would import it, and fail for want of CUDA."""
    folder = str(tmp_path_factory.mktemp("transformer_engine"))
    install = ["install", "--quiet", "--no-deps", "--no-compile", "transformer_engine==2.21.0"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", folder], check=True)
    process = Ranks(1)

    def run(check, *arguments):
        if not process.processes:
            process.run(te_on_cpu.load, folder)
        return process.run(check, *arguments)[0]

    yield run
    process.close()


def libraries():
    import transformer_engine.pytorch as te

    from te_attn.integrations.transformer_engine import replace_attention

    torch.manual_seed(0)
    return te, replace_attention


def new_layer(te, **settings):
    defaults = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "attn_input_format": "bshd"}
    layer = te.TransformerLayer(WIDTH, 32, HEADS, device="cpu", **defaults, **settings)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    return layer


def check_layer(name):
    te, replace_attention = libraries()
    settings, keywords = LAYERS[name]
    layer, real = new_layer(te, **settings), ~PADDING[:, 0, 0]
    x, memory = torch.randn(2, LENGTH, WIDTH), torch.randn(2, 5, WIDTH)
    if name == "decoder":
        keywords = {"encoder_output": memory}
    parameters, keys = list(layer.parameters()), list(layer.state_dict())

    def step():
        out = layer(x, **keywords)[real]
        gradients = torch.autograd.grad(out.sin().sum(), parameters)
        return out, *gradients

    expected = step()
    assert replace_attention(layer) is layer
    torch.testing.assert_close(step(), expected, rtol=1e-3, atol=1e-3)
    ours = [m for m in layer.modules() if isinstance(m, te_attn.DotProductAttention)]
    assert [m.last_selection.backend for m in ours] == ["flash"] * (1 + (name == "decoder"))
    assert list(map(id, layer.parameters())) == list(map(id, parameters))
    assert list(layer.state_dict()) == keys


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_its_results_and_parameters(name, beside_te):
    beside_te(check_layer, name)


def check_decoding():
    te, replace_attention = libraries()
    layer, x = new_layer(te, layer_number=3).eval(), torch.randn(2, LENGTH, WIDTH)
    expected = layer(x)
    replace_attention(layer)
    cache = te_attn.InferenceParams(2, 64, HEADS, WIDTH // HEADS, torch.float32)
    outs = []
    for new in x.split([LENGTH - 2, 1, 1], 1):
        cache.pre_step(dict.fromkeys((0, 1), new.shape[1]))
        outs.append(layer(new, inference_params=cache, self_attn_mask_type="padding_causal"))
    torch.testing.assert_close(torch.cat(outs, 1), expected, rtol=1e-4, atol=1e-4)


def test_a_layer_decodes_with_our_cache(beside_te):
    beside_te(check_decoding)


def check_settings():
    te, replace_attention = libraries()
    tracker = Mock(fork=nullcontext)
    settings = {
        "num_attention_heads": 8,
        "num_gqa_groups": 4,
        "attention_dropout": 0.25,
        "qkv_format": "thd",
        "attn_mask_type": "padding_causal_bottom_right",
        "window_size": (5, 0),
        "bottom_right_diagonal": True,
        "softcap": 20.0,
        "tp_size": 2,
        "get_rng_state_tracker": lambda: tracker,
        "layer_number": 7,
        "attention_type": "cross",
        "cp_group": torch.distributed.group.WORLD,
        "cp_global_ranks": [0],
        "cp_comm_type": "a2a",
        "softmax_scale": 0.3,
        "return_max_logit": True,
        "name": "mine",
    }
    ours = replace_attention(te.DotProductAttention(kv_channels=(16, 8), **settings).eval())
    assert {name: getattr(ours, name) for name in settings} == settings
    assert (ours.hidden_size_per_attention_head_k, ours.hidden_size_per_attention_head_v) == (16, 8)
    assert isinstance(ours, te_attn.DotProductAttention) and not ours.training
    theirs = te.DotProductAttention(kv_channels=16, sequence_parallel=True, **settings)
    assert replace_attention(theirs).get_rng_state_tracker is None


def test_every_setting_is_kept(beside_te):
    beside_te(check_settings)


def check_sharing():
    te, replace_attention = libraries()
    shared = te.DotProductAttention(HEADS, 16)
    model = replace_attention(nn.Sequential(shared, nn.ModuleDict({"again": shared})))
    first = model[0]
    assert isinstance(first, te_attn.DotProductAttention) and model[1]["again"] is first
    assert replace_attention(model)[0] is first
    assert repr(pickle.loads(pickle.dumps(model))) == repr(copy.deepcopy(model)) == repr(model)


def test_a_shared_module_stays_shared_and_a_second_call_changes_nothing(beside_te):
    beside_te(check_sharing)


def check_refusals():
    te, replace_attention = libraries()

    class Custom(te.DotProductAttention):
        pass

    model = nn.Sequential(te.DotProductAttention(HEADS, 16), Custom(HEADS, 16))
    with pytest.raises(TypeError, match="1 is a Custom, a subclass"):
        replace_attention(model)
    assert type(model[0]) is te.DotProductAttention
    del model[0].softcap
    with pytest.raises(TypeError, match=r"has no softcap; expected Transformer Engine 2\.21"):
        replace_attention(model[0])
    with pytest.raises(ValueError, match="Linear holds no DotProductAttention"):
        replace_attention(nn.Linear(1, 1))


def test_a_model_that_cannot_be_converted_is_left_whole(beside_te):
    beside_te(check_refusals)


def run_example():
    with redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/te_layer.py"))["main"]()
    return printed.getvalue()


def test_the_example(beside_te):
    assert beside_te(run_example) == "flash matches TE\n"
