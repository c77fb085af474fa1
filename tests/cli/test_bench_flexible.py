"""The benchmark's rows with a score function or a block mask."""

from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

from te_attn._bench.case import Case
from te_attn._bench.results import Results
from te_attn._bench.rows import find_rows
from te_attn._bench.runner import Session

CPU = torch.device("cpu")


@pytest.mark.parametrize("row", find_rows(["flexible"])[1:], ids=lambda row: row.name)
def test_a_row_passes_its_check_and_peers_that_would_ignore_the_function_refuse(row):
    sizes = {"seq_q": 1280, "seq_kv": 1280, "heads": 2, "kv_heads": 2, "head_qk": 8, "head_v": 8}
    row = replace(row, batch=1, dtype="float32", **sizes)
    session = Session(Results({}), CPU, rounds=0)
    session.run(row, ["train"], ["auto", "sdpa"])
    assert [each.status for each in session.results.measurements] == ["ok", "refused"]
    case = Case(row, CPU)
    if case.mask_mod:
        visible = create_mask(case.mask_mod, 1, 1, 1280, 1280, "cpu").sum()
        assert case.flops("forward") == 2 * 16 * 2 * visible
