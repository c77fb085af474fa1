"""The adapters' examples run as the docs say."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


@pytest.fixture
def printed_by(capsys):
    def run(name):
        runpy.run_path(str(EXAMPLES / name))["main"]()
        return capsys.readouterr().out

    return run


def test_drop_ins(printed_by):
    assert printed_by("drop_ins.py").count("matches torch") == 4


def test_flash_attn_3(printed_by):
    assert printed_by("flash_attn_3.py").count("matches torch") == 2


def test_score_function(printed_by):
    assert "look back by [3, 3]" in printed_by("score_function.py")


def test_vision_tower(printed_by):
    pytest.importorskip("transformers")
    assert "matches sdpa" in printed_by("vision_tower.py")


def test_patch_sdpa(printed_by, problems):
    assert "matches torch" in printed_by("patch_sdpa.py") and len(problems) == 2


@pytest.mark.hub
def test_transformers(printed_by):
    pytest.importorskip("transformers")
    assert "gives the same tokens" in printed_by("generate_with_transformers.py")


@pytest.mark.filterwarnings("ignore")  # that Transformer Engine and Apex are missing
def test_megatron(printed_by):
    parallel_state = pytest.importorskip("megatron.core.parallel_state")
    try:
        printed = printed_by("megatron_layer.py")
    finally:
        parallel_state.destroy_model_parallel()
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < 0.8 * first
