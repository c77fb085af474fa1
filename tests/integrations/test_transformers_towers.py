"""A vision tower makes one call for each layer, whatever the number of its windows and images."""

import copy

import pytest
import torch
from small_models import SMALL

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("registered")

GRIDS = [[1, 12, 20], [1, 4, 6]]


def qwen(implementation):
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 64}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**SMALL, "rope_parameters": rotary},
        vision_config={
            **vision,
            "depth": 2,
            "fullatt_block_indexes": [1],
            "initializer_range": 0.2,
        },
    )
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config, attn_implementation=implementation)


def features(model):
    generator = torch.Generator().manual_seed(0)
    patches = torch.randn(264, 3 * 2 * 14 * 14, generator=generator).to(model.device, model.dtype)
    return model.visual(patches, torch.tensor(GRIDS, device=model.device)).pooler_output


@pytest.mark.parametrize("when", ["built", "set", "rebuilt"])
def test_a_tower_passes_its_lengths(when, device, dtype, assert_near, problems):
    model = qwen("eager" if when == "set" else "te_attn")
    if when == "set":
        model.set_attn_implementation("te_attn")
    elif when == "rebuilt":
        torch.manual_seed(0)
        model = type(model)(copy.deepcopy(model.config))
    actual = features(model.to(device, dtype))
    assert [(problem.q_format, problem.batch) for problem in problems] == [("thd", 7), ("thd", 2)]
    assert model.config.text_config._attn_implementation == "te_attn"

    model.set_attn_implementation("sdpa")
    assert_near(actual, features(model))
    assert len(problems) == 2


def test_a_saved_model_loads_without_te_attn(tmp_path):
    qwen("te_attn").save_pretrained(tmp_path)
    assert "te_attn" not in (tmp_path / "config.json").read_text()
