"""The manual's examples run, and its generated table is current."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_support_table_follows_the_rules():
    script = runpy.run_path(str(ROOT / "scripts/support_table.py"))
    assert script["PAGE"].read_text() == script["updated_page"](), "run scripts/support_table.py"


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md", "docs/score-functions.md"])
def test_the_examples_run(page, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec("\n".join(blocks), names := {})
    assert names["out"].isfinite().all() and "selected" in capsys.readouterr().out
