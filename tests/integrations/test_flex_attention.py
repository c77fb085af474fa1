"""The drop-in against torch's own FlexAttention, run without compiling."""

import gc
import inspect
import weakref

import pytest
import torch
from torch.nn.attention import flex_attention as theirs

from harness import score_reference, targets
from te_attn.integrations import _flex_masks
from te_attn.integrations.flex_attention import flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
anywhere = targets.on([targets.AUTO_CPU, targets.AUTO_GPU])
LENGTH = 200


def inputs(device="cpu", dtype=torch.float32, kv_batch=2):
    torch.manual_seed(0)
    shapes = [(2, 4, LENGTH, 64), *[(kv_batch, 2, LENGTH, 64)] * 2]
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def document_mask(ids, batch=2):
    def same_document(b, h, q, k):
        return ids[b, q] == ids[b, k]

    mask_mod = theirs.and_masks(same_document, lambda b, h, q, k: q >= k)
    return theirs.create_block_mask(mask_mod, batch, None, LENGTH, LENGTH, ids.device)


def documents(device="cpu"):
    return torch.arange(LENGTH, device=device) // torch.tensor([[70], [150]], device=device)


@pytest.fixture
def conversions(monkeypatch):
    calls, make = [], _flex_masks.make_tables
    monkeypatch.setattr(_flex_masks, "make_tables", lambda *a: calls.append(1) or make(*a))
    return calls


def test_it_has_torchs_signature():
    signatures = map(inspect.signature, (flex_attention, theirs.flex_attention))
    ours, expected = (
        [(p.name, p.kind, p.default) for p in s.parameters.values()] for s in signatures
    )
    assert ours == expected


@pytest.mark.parametrize("kv_batch", [2, 1])
def test_output_lse_and_layout_are_torchs(kv_batch):
    slopes = torch.rand(4) / 8
    keywords = {
        "score_mod": lambda s, b, h, q, k: s + slopes[h] * (k - q),
        "block_mask": document_mask(documents()),
        "scale": 0.2,
        "enable_gqa": True,
        "return_aux": theirs.AuxRequest(lse=True),
    }
    q, k, v = inputs(kv_batch=kv_batch)
    for query in (q, q.transpose(1, 2).contiguous().transpose(1, 2)):
        (out, aux), (expected, their_aux) = (
            each(query, k, v, **keywords) for each in (flex_attention, theirs.flex_attention)
        )
        torch.testing.assert_close((out, aux.lse), (expected, their_aux.lse), atol=1e-5, rtol=1e-5)
        assert out.stride() == query.stride() and aux.max_scores is None


@anywhere
@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=torch.__version__ < "2.10")
def test_training_with_a_document_mask_and_a_learned_bias(target, compiler, conversions):
    torch.compiler.reset()
    ids, dtype = documents(target.device), torch.bfloat16 if target.is_gpu else torch.float32
    mask, table = document_mask(ids), torch.randn(4, 32, device=target.device).requires_grad_()
    flex = (
        torch.compile(flex_attention, fullgraph=True, backend=compiler)
        if compiler
        else flex_attention
    )

    def attend(q, k, v, score_fn):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return flex(*heads_first, score_fn, mask, enable_gqa=True).transpose(1, 2).flatten(2)

    for _ in range(2):
        score_reference.assert_matches(
            attend,
            lambda t: lambda s, b, h, q, k: s + t[h, (q - k).clamp(0, 31)],
            [x.transpose(1, 2).requires_grad_() for x in inputs(target.device, dtype)],
            [table],
            visible=(ids[:, None, :, None] == ids[:, None, None]).tril(),
        )
    assert len(conversions) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_follows_what_its_function_reads(mode, conversions):
    with mode():
        state, qkv = {"reach": 30, "gaps": torch.zeros(4, dtype=torch.int64)}, inputs()
        mask = theirs.create_block_mask(
            lambda b, h, q, k: ((q - k).abs() < state["reach"]) & (k % 7 != state["gaps"][h]),
            *(None, None, LENGTH, LENGTH, "cpu"),
        )
        changes = [
            lambda: None,
            lambda: state.update(reach=20),
            lambda: state["gaps"].add_(torch.arange(4)),
            lambda: state.update(gaps=torch.ones(4, dtype=torch.int64)),
        ]
        for count, change in enumerate(changes, 1):
            change()
            expected = theirs.flex_attention(*qkv, block_mask=mask, enable_gqa=True)
            for _ in range(2):
                out = flex_attention(*qkv, block_mask=mask, enable_gqa=True)
                torch.testing.assert_close(out, expected, atol=1e-5, rtol=1e-5)
            assert len(conversions) == count


def test_a_conversion_is_freed_with_its_mask():
    mask = document_mask(documents())
    flex_attention(*inputs(), block_mask=mask, enable_gqa=True)
    table = weakref.ref(_flex_masks._conversions[mask.kv_indices].tables.blocks)
    del mask
    gc.collect()
    assert table() is None


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"enable_gqa": False}, ValueError, "enable_gqa=True"),
        ({"block_mask": torch.ones(1)}, TypeError, "expected a BlockMask"),
        ({"return_aux": theirs.AuxRequest(max_scores=True)}, NotImplementedError, "max_scores"),
        (
            {"block_mask": theirs.create_block_mask(theirs.noop_mask, 1, 1, 64, 64, "cpu")},
            ValueError,
            r"shape \[1, 1, 64, 64\]",
        ),
    ],
)
def test_an_error_names_the_cause(keywords, error, message):
    with pytest.raises(error, match=message):
        flex_attention(*inputs(), **{"enable_gqa": True} | keywords)
