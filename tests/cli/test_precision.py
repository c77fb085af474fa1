"""The `precision` command."""

import re

import pytest
import torch

from te_attn._bench.capture import Capture, Layer
from te_attn._cli import main


def worst_dq(output):
    """In percent, by contestant."""
    rows = [re.split(r" {3,}", line) for line in output.splitlines() if "%" in line]
    return {row[0]: float(row[2].split(" / ")[1].rstrip("%")) for row in rows}


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["precision", *map(str, arguments)])
    assert exit.value.code == 2
    return capsys.readouterr().err


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)
    q, dout = torch.randn(2, 1, 4, 96, 64).bfloat16()
    k, v = (torch.randn(2, 1, 2, 96, 64) + 16 * torch.randn(2, 1, 2, 1, 64)).bfloat16()
    Capture("synthetic", [Layer(q, k, v, dout, 0.125)] * 2).save(path := tmp_path / "synthetic.pt")
    return path


@pytest.mark.parametrize(
    ("device", "peers"),
    [
        ("cpu", {"torch's SDPA"}),
        pytest.param("cuda", {"fused", "torch's FA2", "torch's cuDNN"}, marks=pytest.mark.gpu),
    ],
)
def test_a_saved_capture_is_judged_offline(saved, capsys, device, peers):
    assert main(["precision", str(saved), "--device", device]) == 0
    output = capsys.readouterr().out
    errors = worst_dq(output)
    assert "synthetic: 8 heads, 96 tokens" in output
    assert set(errors) == {"flash", "flash, precise", "unfused", "unfused, precise", *peers}
    for name, error in errors.items():
        assert (error < 1.5) == name.endswith("precise"), output


@pytest.mark.hub
def test_what_is_saved_gives_the_same_table(tmp_path, capsys):
    pytest.importorskip("transformers")
    main(["precision", "EleutherAI/pythia-14m", "--tokens", "48", "--save", str(tmp_path / "new")])
    first = capsys.readouterr().out
    main(["precision", str(tmp_path / "new/pythia-14m.pt")])
    assert capsys.readouterr().out == first
    assert "pythia-14m: 24 heads, 48 tokens" in first
    assert "at most 2048 tokens" in refusal(capsys, "EleutherAI/pythia-14m", "--tokens", 3000)


def test_bad_input_is_named(saved, capsys):
    assert "No such file" in refusal(capsys, saved.with_name("missing.pt"))
    assert "at least 3" in refusal(capsys, saved, "--tokens", 2)
    assert "same name" in refusal(capsys, "a/model", "b/model", "--save", saved.parent)
    saved.write_bytes(saved.read_bytes()[:1000])
    assert f"{saved} is damaged" in refusal(capsys, saved)
    torch.save({"weights": torch.ones(1)}, saved)
    assert "not written by --save" in refusal(capsys, saved)
