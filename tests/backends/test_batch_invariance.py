"""`batch_invariant=True`: a row has the bits that it has when its sequence is computed alone."""

from dataclasses import replace
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import te_attn
from harness import Case, check, make_data, run, targets
from harness.bits import FEATURES, assert_same_bits, rows_of
from harness.case import round_up
from harness.draw import SCALE, SEED, draw_case
from harness.switches import batch_invariant, precise
from te_attn.integrations.flash_attn import flash_attn_with_kvcache

FLASH = [targets.FLASH_CPU, *targets.FLASH_FAMILIES]
invariant_targets = targets.on([*FLASH, targets.AUTO_GPU])
PAGE_SIZES = [1, 7, 16, 64, 256]


class Sequences:
    """Some sequences, the results of each one alone, and calls on parts of them."""

    def __init__(self, case, lengths, target):
        target.require()
        self.case = case.but(seq_q=max(lengths), seq_kv=max(lengths), batch=len(lengths))
        self.lengths, self.target = lengths, batch_invariant(target)
        self.data = make_data(self.case, target.device)
        self.alone = [self.run([(entry, 0, length)]) for entry, length in enumerate(lengths)]

    def run(self, chunks, **layout):
        """A chunk (sequence, begin, end) has those queries, and all the keys before `end`."""
        ends = tuple(end for _, _, end in chunks)
        counts = tuple(end - begin for _, begin, end in chunks)
        spare, gap = layout.pop("spare", 0), layout.get("gap") or 1
        seq_q, seq_kv = (round_up(max(lengths) + spare, gap) for lengths in (counts, ends))
        case = self.case.but(seq_q=seq_q, seq_kv=seq_kv, batch=len(chunks), **layout)
        is_ragged = len(set(counts)) > 1 or len(set(ends)) > 1
        if is_ragged or spare or case.format == "thd" or case.page_size:
            case = case.but(lengths_q=counts, lengths_kv=ends)
            if case.mask_type != "arbitrary":
                case = case.but(mask_type=f"padding_{case.mask_type}".removesuffix("_no_mask"))

        data = make_data(case, self.target.device)
        for place, (entry, begin, end) in enumerate(chunks):
            rows, keys = data.real_q[place], data.real_kv[place]
            data.q[place, rows] = self.data.q[entry, begin:end]
            data.k[place, keys], data.v[place, keys] = (
                tensor[entry, :end] for tensor in (self.data.k, self.data.v)
            )
            for own, whole in ((data.bias, self.data.bias), (data.hidden, self.data.hidden)):
                if own is not None:
                    scores = place, 0, rows.nonzero(), keys.nonzero().T
                    own[scores] = whole[entry, 0, begin:end, :end]
        results = run(case, self.target, replace(data, sink=self.data.sink))
        return [rows_of(results, place, rows) for place, rows in enumerate(data.real_q)]

    def expected(self, entry, begin, end):
        (whole,) = self.alone[entry]
        return {"out": whole["out"][begin:end], "lse": whole["lse"][:, begin:end]}

    def check(self, chunks, **layout):
        for chunk, found in zip(chunks, self.run(chunks, **layout), strict=True):
            assert_same_bits(found, self.expected(*chunk), f"{chunk} of {chunks}, {layout}")


def causal(heads=4, kv_heads=2, size=64, **features):
    case = Case(0, 0, 0, heads, kv_heads, size, size, mask_type="causal_bottom_right")
    return case.but(lse=True, train=False, **features)


@st.composite
def problems(draw, target, feature):
    """A GPU's lengths reach those at which it would change its tiles, or split the keys."""
    plain = feature in ("plain", "bidirectional")
    longest = (4500 if plain else 1500) if target.is_gpu else 260
    length = st.one_of(st.integers(1, 70), st.integers(71, longest))
    case = causal(
        *draw(st.sampled_from([(4, 4), (4, 2), (8, 1), (3, 1)])),
        size=draw(st.sampled_from([64, 128, 32, 256] if plain else [64, 128])),
        dtype=draw(st.sampled_from(["bf16"] if target.is_gpu else ["fp32", "fp32", "bf16"])),
        values=draw(st.sampled_from(["normal", "peaked", "large"])),
        **FEATURES.get(feature, {"mask_type": "no_mask"}),
    )
    return case, draw(st.lists(length, min_size=1, max_size=4))


@st.composite
def chunks_of(draw, lengths, kinds):
    """One call's chunks: all of one kind, or a mixture, as a server batches them."""
    kinds = draw(st.sampled_from([kinds, *([kind] for kind in kinds)]))
    chunks = []
    for entry in draw(st.lists(st.integers(0, len(lengths) - 1), min_size=1, max_size=6)):
        kind, length = draw(st.sampled_from(kinds)), lengths[entry]
        end = length if kind == "whole" else length - draw(st.integers(0, length - 1))
        most = {"token": 1, "tokens": min(end, 8)}.get(kind, end)
        count = end if kind in ("whole", "prefix") else draw(st.integers(1, most))
        chunks.append((entry, end - count, end))
    return chunks


@st.composite
def layouts(draw, feature):
    formats = ["bshd", "sbhd"] + ["thd"] * (feature not in ("bias", "mask"))
    layout = {
        "format": draw(st.sampled_from(formats)),
        "spare": draw(st.sampled_from([0, 0, 3, 200])),
        "max_logit": draw(st.booleans()),
    }
    if feature not in ("bias", "mask", "bidirectional") and draw(st.booleans()):
        return layout | {"page_size": draw(st.sampled_from(PAGE_SIZES)), "lse": False}
    if layout["format"] == "thd":
        layout["gap"] = draw(st.sampled_from([0, 8]))
    elif feature != "mask":
        layout["padding"] = draw(st.sampled_from(["cu_seqlens", "right"]))
    return layout | {"train": draw(st.booleans())}


@invariant_targets
@pytest.mark.parametrize("feature", [*FEATURES, "bidirectional"])
@settings(max_examples=max(round(15 * SCALE), 1))
@given(data=st.data())
def test_any_batch_chunking_and_layout(target, feature, data):
    case, lengths = data.draw(problems(target, feature))
    sequences = Sequences(case, lengths, target)
    kinds = ["whole"] + ["prefix", "chunk", "tokens", "token"] * (feature != "bidirectional")
    for _ in range(4):
        sequences.check(data.draw(chunks_of(lengths, kinds)), **data.draw(layouts(feature)))


@invariant_targets
@pytest.mark.parametrize(
    ("dtype", "size"),
    [*(("bf16", size) for size in (64, 80, 128, 256, 512)), ("fp16", 128), ("fp32", 64)],
)
def test_from_one_sequence_to_a_full_device(target, dtype, size):
    length, batches = (2100, (1, 8, 150)) if target.is_gpu else (150, (1, 9))
    sequences = Sequences(causal(4, 2, size, dtype=dtype), [length], target)
    for batch in batches:
        sequences.check([(0, length - 1, length)] * batch)
        sequences.check([(0, 0, 50)] * batch)
        sequences.check([(0, 0, length)] * min(batch, 24))
    sequences.check([(0, length - 3, length), (0, 70, 71)], page_size=16, lse=False)


@invariant_targets
@pytest.mark.parametrize("size", [64, 128])
def test_with_precise_as_well(target, size):
    """A last-place change in a row's sum moves only one output in thousands."""
    length, count = (1500, 600) if target.is_gpu else (150, 20)
    sequences = Sequences(causal(8, 2, size, dtype="fp16"), [length], precise(target))
    sequences.check([(0, end - 1, end) for end in range(length - count, length, 10)])
    sequences.check([(0, length - 8, length)] * 3, page_size=16, lse=False)
    sequences.check([(0, length - count, length)])
    sequences.check([(0, 0, length)] * 12)


@invariant_targets
@pytest.mark.parametrize("page_size", [None, 16])
def test_a_prompt_and_then_token_by_token(target, page_size):
    prompts, steps = (120, 57), 12
    sequences = Sequences(causal(dtype="fp16"), [count + steps for count in prompts], target)
    qkv = sequences.data.q, sequences.data.k, sequences.data.v
    paging = {"is_paged": True, "page_size": page_size} if page_size else {}
    cache = te_attn.InferenceParams(2, 256, 2, 64, torch.float16, device=target.device, **paging)
    module = te_attn.DotProductAttention(
        4, 64, 2, qkv_format="thd", attn_mask_type="padding_causal", batch_invariant=True
    )
    done = [0, 0]
    for counts in [prompts, *[(1, 1)] * steps]:
        chunks = [(entry, done[entry], done[entry] + counts[entry]) for entry in (0, 1)]
        done = [end for _, _, end in chunks]
        cache.pre_step(dict(enumerate(counts)))
        new = [torch.cat([x[entry, begin:end] for entry, begin, end in chunks]) for x in qkv]
        with target.active(), torch.no_grad():
            out = module(*new, inference_params=cache)
        expected = torch.cat([sequences.expected(*chunk)["out"] for chunk in chunks])
        assert_same_bits({"out": out}, {"out": expected.flatten(1)}, chunks)


@invariant_targets
@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_one_split_in_the_flash_attn_drop_in(target, page_size):
    length = 4000 if target.is_gpu else 200
    sequences = Sequences(causal(dtype="fp16"), [length], target)
    data, pages = sequences.data, -(-length // page_size)
    table = torch.randperm(pages, device=target.device)
    caches = data.k.new_zeros(2, pages, page_size, 2, 64)
    token = torch.arange(length, device=target.device)
    caches[:, table[token // page_size], token % page_size] = torch.cat([data.k, data.v])
    for end in (1, 65, length):
        with target.active():
            out, lse = flash_attn_with_kvcache(
                data.q[:, end - 1 : end],
                *caches,
                cache_seqlens=end,
                block_table=table[None].int(),
                causal=True,
                num_splits=1,
                return_softmax_lse=True,
            )
        assert_same_bits({"out": out[0], "lse": lse[0]}, sequences.expected(0, end - 1, end), end)


@pytest.mark.parametrize("feature", [name for name in FEATURES if name != "mask"])
@pytest.mark.parametrize("padding", ["left", "both"])
def test_left_padding_on_the_cpu(feature, padding):
    case = causal(dtype="fp32", **FEATURES[feature])
    sequences = Sequences(case, [200, 93], targets.FLASH_CPU)
    sequences.check([(0, 0, 200), (1, 0, 93)], padding=padding, spare=7)
    sequences.check([(0, 199, 200), (1, 90, 93)], padding=padding, spare=7)


@targets.on(FLASH)
def test_drawn_problems_are_still_right(target):
    random, sizes = Random(f"{SEED} invariant"), [(64, 64), (128, 128), (24, 40)]
    cases = [draw_case(random, sizes, ["bf16"], n % 4 > 0, 200) for n in range(20)]
    check(cases, batch_invariant(target))


def test_only_flash_accepts_it():
    q = torch.randn(8, 1, 2, 16)
    with pytest.raises(te_attn.NoBackendError, match="batch_invariant"):
        te_attn.attention(q, q, q, batch_invariant=True, backend="unfused")
    with pytest.raises(te_attn.NoBackendError, match="float64"):
        te_attn.attention(*[q.double()] * 3, batch_invariant=True)
