"""Truncating, forking, trees and biases: each step still equals the full forward."""

import math
import pickle
import runpy
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import te_attn

HEADS, MAX_BATCH, MAX_LENGTH = 4, 3, 24
LAYERS = {1: (2, 16, 16), 2: (1, 32, 16)}  # key heads, and both head sizes
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PAGING = [{}, {"is_paged": True, "page_size": 4}]
FORMATS = ["bshd", "sbhd", "thd"]
E4M3 = torch.float8_e4m3fn
DESCALES = {
    "k_descale": {1: [0.01, 0.3], 2: 0.02},
    "v_descale": {1: 0.004, 2: 1.5},
}  # some saturate


class Server:
    """A cache, beside a plain list of each sequence's tokens. A token is its own q, k and v."""

    def __init__(self, device="cpu", qkv_format="bshd", backend=None, has_bias=False, **options):
        self.device, self.format, self.texts = device, qkv_format, {}
        self.dtype = torch.float32 if device == "cpu" else torch.float16
        self.generator = torch.Generator().manual_seed(0)
        heads, keys, values = ({n: sizes[i] for n, sizes in LAYERS.items()} for i in range(3))
        options = {"dtype": self.dtype, "head_dim_v": values, "device": device, **options}
        self.cache = te_attn.InferenceParams(MAX_BATCH, MAX_LENGTH, heads, keys, **options)
        self.by_key = self.randn(HEADS, 1, MAX_LENGTH) if has_bias else None
        named = {"softmax_type": "off-by-one", "qkv_format": qkv_format, "backend": backend}
        named["attn_mask_type"] = "padding_causal"
        self.layers = {
            n: te_attn.DotProductAttention(HEADS, sizes, kv_heads, layer_number=n, **named)
            for n, (kv_heads, *sizes) in LAYERS.items()
        }

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def truncate(self, name, length, keep=()):
        self.cache.truncate(name, length, keep=keep)
        self.texts[name] = self.texts[name][[*range(length), *keep]]

    def fork(self, name, new_name):
        self.cache.fork(name, new_name)
        self.texts[new_name] = self.texts[name]

    def step(self, counts, tree=None):
        """`tree` is a mask [new tokens, new tokens] in place of causality."""
        self.cache.pre_step(counts)
        new = {name: self.randn(count, HEADS + 4, 32) for name, count in counts.items()}
        self.texts = {name: torch.cat([self.texts.get(name, x[:0]), x]) for name, x in new.items()}
        named = {"inference_params": self.cache}
        if tree is not None:
            named.update(attn_mask_type="arbitrary", attention_mask=tree.to(self.device))
        if self.by_key is not None:
            bias = self.by_key[None, ..., : max(2, *map(len, self.texts.values()))]
            named.update(core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
        rows = max(1, *counts.values()) if tree is None else len(tree)
        for number, layer in self.layers.items():
            out = layer(*split(self.batch(new.values(), rows), number), **named)
            wanted = [self.expected(name, count, number, tree) for name, count in counts.items()]
            tolerance = 1e-5 if self.dtype == torch.float32 else 4e-3
            wanted = self.batch(wanted, rows).nan_to_num()
            torch.testing.assert_close(out.double(), wanted, atol=tolerance, rtol=0)

    def batch(self, pieces, rows):
        """Padded with NaN."""
        pieces = list(pieces)
        padding = pieces[0].new_full((rows, *pieces[0].shape[1:]), math.nan)
        if self.format == "thd":
            return torch.cat([*pieces, padding[:1]])
        stacked = torch.stack([torch.cat([piece, padding])[:rows] for piece in pieces])
        return stacked if self.format == "bshd" else stacked.transpose(0, 1)

    def stored(self, values, layer, which):
        if self.cache.dtype != E4M3:
            return values
        descale = torch.tensor(DESCALES[f"{which}_descale"][layer], device=self.device).view(-1, 1)
        return (values.float() / descale).clamp(-448, 448).to(E4M3).float() * descale

    def expected(self, name, count, layer, tree):
        q, k, v = split(self.texts[name], layer)
        k, v = (
            self.stored(x, layer, which).double().repeat_interleave(HEADS // x.shape[1], 1)
            for which, x in (("k", k), ("v", v))
        )
        first = len(k) - count
        scores = torch.einsum("qhd,khd->hqk", q[first:].double(), k) / math.sqrt(k.shape[-1])
        if self.by_key is not None:
            scores += self.by_key[..., : len(k)]
        hidden = torch.ones(count, count).triu(1).bool() if tree is None else tree[:count, :count]
        scores[..., first:].masked_fill_(hidden.to(self.device), -math.inf)
        with_sink = torch.nn.functional.pad(scores, (0, 1))
        return torch.einsum("hqk,khd->qhd", with_sink.softmax(-1)[..., :-1], v).flatten(1)

    def check_pages(self):
        """Every page is free or owned, never both, and its owners are counted."""
        if not self.cache.is_paged:
            return
        pool = self.cache.cache_manager._pool
        owners = Counter(page for pages in pool.owned.values() for page in pages)
        assert sorted([*owners, *pool.free]) == list(range(pool.pages))
        assert pool.other_owners == {page: n - 1 for page, n in owners.items() if n > 1}
        needed = {name: -(-len(text) // pool.page_size) for name, text in self.texts.items()}
        assert {name: len(pages) for name, pages in pool.owned.items()} == needed


def split(tokens, layer):
    kv_heads, key_size, value_size = LAYERS[layer]
    q, k, v = tokens.split([HEADS, 2, 2], -2)
    return q[..., :key_size], k[..., :kv_heads, :key_size], v[..., :kv_heads, :value_size]


def tree_mask(parents):
    """A token sees itself and its ancestors. -1 is the end of the text."""
    visible = torch.eye(len(parents), dtype=torch.bool)
    for token, parent in enumerate(parents):
        if parent >= 0:
            visible[token] |= visible[parent]
    return ~visible


def run_random_edits(server, data):
    names, counts = st.integers(0, 4), st.sampled_from([1, 1, 1, 0, 2, 5])
    for action in data.draw(st.lists(st.sampled_from("ssstkffrc"), min_size=4, max_size=12)):
        running = list(server.texts)
        if action in "sr" or not running:
            step = data.draw(st.dictionaries(names, counts, max_size=1))
            step |= {name: data.draw(counts) for name in data.draw(st.permutations(running))}
            step = dict(list(step.items() or [(0, 3)])[: data.draw(st.integers(2, MAX_BATCH))])
            parents = [data.draw(st.integers(-1, token - 1)) for token in range(5)]
            try:
                server.step(step, tree_mask(parents) if action == "r" else None)
            except RuntimeError as error:
                assert "the cache is full" in str(error)
        elif action == "c":
            server.cache = pickle.loads(pickle.dumps(server.cache))
        elif action == "f":
            name = data.draw(st.sampled_from(running))
            server.fork(name, next(new for new in range(99) if new not in running))
        else:
            name = data.draw(st.sampled_from(running))
            end = len(server.texts[name])
            length = data.draw(st.integers(0, end))
            keep = [at for at in range(length, end) if action == "k" and data.draw(st.booleans())]
            try:
                server.truncate(name, length, keep)
            except ValueError as error:
                assert "shares with a fork" in str(error)
        assert server.cache.sequences == {name: len(text) for name, text in server.texts.items()}
        server.check_pages()
    server.cache.reset()
    server.texts = {}
    server.check_pages()


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=25 if torch.cuda.is_available() else 120, deadline=None)
@given(
    qkv_format=st.sampled_from(FORMATS),
    pages=st.sampled_from([(None, None), (1, 20), (3, 6), (3, None), (8, 4)]),
    backend=st.sampled_from([None, "unfused"]),
    has_bias=st.booleans(),
    storage=st.sampled_from([{}, {"dtype": E4M3, **DESCALES}]),
    data=st.data(),
)
def test_any_steps_joins_truncations_and_forks_equal_the_full_forward(
    device, qkv_format, pages, backend, has_bias, storage, data
):
    paging = {"is_paged": bool(pages[0]), "page_size": pages[0], "total_num_pages": pages[1]}
    run_random_edits(Server(device, qkv_format, backend, has_bias, **paging, **storage), data)


@pytest.mark.parametrize("qkv_format", FORMATS)
@pytest.mark.parametrize("paging", PAGING)
def test_an_e4m3_cache_is_never_indexed_by_a_tensor(paging, qkv_format, monkeypatch):
    """torch 2.9 cannot do that on the CPU."""
    index_anything = torch.Tensor.__getitem__

    def index_as_torch_2_9(tensor, index):
        parts = index if isinstance(index, tuple) else (index,)
        assert tensor.dtype != E4M3 or not any(map(torch.is_tensor, parts))
        return index_anything(tensor, index)

    monkeypatch.setattr(torch.Tensor, "__getitem__", index_as_torch_2_9)
    server = Server("cpu", qkv_format, "unfused", dtype=E4M3, **DESCALES, **paging)
    server.step({"a": 7, "b": 2})
    server.truncate("a", 3, keep=[4, 6])
    server.fork("a", "c")
    server.step({"c": 1, "b": 1, "a": 2})
    keys, _ = server.cache.convert_paged_to_nonpaged(2)
    expected = server.stored(split(server.texts["c"], 2)[1], 2, "k")
    assert torch.equal(keys[0, :6].float() * DESCALES["k_descale"][2], expected)


def test_forks_share_pages_until_they_write():
    server = Server(is_paged=True, page_size=4, total_num_pages=5)
    server.step({"a": 10})
    server.fork("a", "b"), server.fork("a", "c")
    server.step({"a": 0, "b": 0, "c": 0})
    table = server.cache.cache_manager.page_table
    assert len(table[:, :3].unique()) == 3
    server.step({"a": 1, "b": 1, "c": 1})  # the last to write needs no copy
    assert len(table[:, :2].unique()) == 2 and len(table[:, 2].unique()) == 3


def test_a_copy_on_write_that_does_not_fit_changes_nothing():
    server = Server(is_paged=True, page_size=4, total_num_pages=3)
    server.step({"a": 10})
    server.fork("a", "b")
    with pytest.raises(RuntimeError, match="needs 4 pages of 4 tokens, and total_num_pages is 3"):
        server.cache.pre_step({"a": 1, "b": 1})
    server.check_pages()
    server.step({"b": 2})


@pytest.mark.parametrize("paging", PAGING)
def test_the_accepted_path_through_a_tree_is_kept(paging):
    server = Server(**paging)
    server.step({"a": 7, "b": 2})
    server.step({"a": 6, "b": 6}, tree_mask([-1, 0, 0, 1, 2, 4]))
    server.truncate("a", 7, keep=[7, 9, 11, 12])
    server.truncate("a", 8, keep=[9, 10])
    server.truncate("b", 3)
    keys, _ = server.cache.convert_paged_to_nonpaged(1)
    assert torch.equal(keys[0, :10], split(server.texts["a"], 1)[1])
    server.fork("a", "c")
    server.step({"c": 1, "b": 1, "a": 2})


@pytest.mark.parametrize("paging", PAGING)
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda cache: cache.truncate("z", 1), "'z' is not running"),
        (lambda cache: cache.truncate("a", 7), "has only 6 tokens"),
        (lambda cache: cache.truncate("a", -1), "length is -1"),
        (lambda cache: cache.truncate("a", 2, keep=[4, 3]), "increasing positions from 2 to 5"),
        (lambda cache: cache.truncate("a", 2, keep=[6]), "increasing positions"),
        (lambda cache: cache.truncate("a", 2, keep=[4]), "shares with a fork"),
        (lambda cache: cache.fork("z", "y"), "'z' is not running"),
        (lambda cache: cache.fork("a", "b"), "'b' is running"),
    ],
)
def test_a_bad_edit_is_named_and_changes_nothing(paging, edit, message):
    server = Server(**paging)
    server.step({"a": 6})
    server.fork("a", "b")
    with pytest.raises(ValueError, match=message):
        edit(server.cache)
    server.step({"a": 1, "b": 1})
    server.check_pages()


def test_a_layer_cannot_run_between_an_edit_and_the_next_step():
    server = Server(is_paged=True, page_size=4)
    server.step({"a": 3})
    server.fork("a", "b")
    with pytest.raises(RuntimeError, match="after any truncate or fork"):
        server.layers[1](*split(server.randn(1, 3, 8, 32), 1), inference_params=server.cache)


@pytest.mark.parametrize("qkv_format", FORMATS)
@pytest.mark.parametrize("paging", PAGING)
@pytest.mark.parametrize("keys", [9, MAX_LENGTH, MAX_LENGTH + 3])
def test_a_bias_for_each_query_and_key(qkv_format, paging, keys):
    server = Server(qkv_format=qkv_format, **paging)
    server.step({"a": 6, "b": 6})
    server.cache.pre_step({"a": 3, "b": 3})
    new, bias = server.randn(2, 3, 8, 32), server.randn(2, HEADS, 3, keys)
    named = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
    out = server.layers[1](*split(server.batch(new, 3), 1), inference_params=server.cache, **named)
    q, k, v = split(torch.cat([torch.stack([*server.texts.values()]), new], 1), 1)
    named.update(core_attention_bias=bias[..., :9], softmax_offset=torch.zeros(HEADS))
    whole = te_attn.attention(
        q[:, 6:], k, v, qkv_format="bshd", attn_mask_type="causal_bottom_right", **named
    )
    torch.testing.assert_close(out, server.batch(whole, 3).nan_to_num())


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"core_attention_bias": torch.zeros(1, 1, 2, 7)}, r"all tokens\] = \[1, 4, 2, 8\]"),
        ({"attention_mask": torch.zeros(2, 8).bool()}, r"new tokens\] = \[1, 4, 2, 2\]"),
        ({"attention_mask": tree_mask([-1, 0]), "window_size": (3, 0)}, "no window"),
    ],
)
def test_a_bias_or_mask_that_does_not_fit_the_step_is_refused(named, message):
    server = Server()
    server.step({"a": 6})
    server.cache.pre_step({"a": 2})
    if "attention_mask" in named:
        named = {**named, "attn_mask_type": "arbitrary"}
    else:
        named = {**named, "core_attention_bias_type": "post_scale_bias"}
    new = split(server.randn(1, 2, 8, 32), 1)
    with pytest.raises(ValueError, match=message):
        server.layers[1](*new, inference_params=server.cache, **named)


def test_a_layer_with_no_head_size_is_named():
    cache = te_attn.InferenceParams(1, 8, 2, {1: 16}, torch.float32, device="cpu")
    with pytest.raises(ValueError, match=r"head_dim_k has layers \[1\]; expected layer_number 2"):
        cache.allocate_memory(2)


@pytest.mark.parametrize("paging", PAGING)
def test_values_that_begin_their_keys_are_stored_once(paging):
    options = {"head_dim_v": 16, "values_in_keys": True, "device": "cpu", **paging}
    cache = te_attn.InferenceParams(2, 16, 1, 24, torch.float32, **options)
    layer = te_attn.DotProductAttention(HEADS, (24, 16), 1, qkv_format="bshd")
    q, k = torch.randn(2, 7, HEADS, 24), torch.randn(1, 7, 1, 24).expand(2, -1, -1, -1)
    cache.pre_step({"a": 6})
    with pytest.raises(ValueError, match=r"expects the view key_layer\[..., :16\]"):
        layer(q[:1, :6], k[:1, :6], k[:1, :6, :, :16].clone(), inference_params=cache)
    layer(q[:1, :6], k[:1, :6], k[:1, :6, :, :16], inference_params=cache)
    cache.fork("a", "b")
    cache = pickle.loads(pickle.dumps(cache))
    cache.pre_step({"b": 1, "a": 1})
    out = layer(q[:, 6:], k[:, 6:], k[:, 6:, :, :16], inference_params=cache)
    torch.testing.assert_close(out, layer(q, k, k[..., :16])[:, 6:])
    keys, values = cache.cache_manager.cache[1]
    assert (keys.data_ptr(), keys.stride()) == (values.data_ptr(), values.stride())


def large_cache(pages, device="cpu"):
    paging = {"is_paged": True, "page_size": 16, "total_num_pages": pages}
    return te_attn.InferenceParams(256, 1 << 17, 8, 128, torch.bfloat16, device=device, **paging)


def test_the_tables_of_a_small_pool_are_small():
    assert len(pickle.dumps(large_cache(pages=512))) < 1 << 20


def test_a_step_takes_no_longer_for_long_sequences():
    def quickest_step(length):
        cache, step = large_cache(pages=256 * (length // 16 + 4)), dict.fromkeys(range(256), 1)
        cache.pre_step(dict.fromkeys(step, length))
        times = []
        for _ in range(40):
            start = time.perf_counter()
            cache.pre_step(step)
            times.append(time.perf_counter() - start)
        return min(times)

    assert quickest_step(16384) < 3 * quickest_step(16)


def test_the_example_of_speculative_decoding_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/speculative.py"))["main"]()
    assert "match the full forward" in capsys.readouterr().out
