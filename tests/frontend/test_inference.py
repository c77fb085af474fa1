"""Decoding with `InferenceParams` gives what one forward over the whole sequences gives."""

import copy
import math
import pickle
import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import te_attn

HEADS, KV_HEADS, HEAD_SIZE, MAX_BATCH, MAX_LENGTH = 4, 2, 16, 3, 40
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PAGING = [{}, {"is_paged": True, "page_size": 4}]


class Decoder:
    """Two layers over made-up sequences, each of which has fixed queries, keys and values."""

    def __init__(self, device="cpu", qkv_format="bshd", features=None, backend=None, **paging):
        self.device, self.format, self.features = device, qkv_format, dict(features or {})
        self.dtype = torch.float32 if device == "cpu" else torch.float16
        self.cache = te_attn.InferenceParams(
            MAX_BATCH, MAX_LENGTH, KV_HEADS, HEAD_SIZE, self.dtype, device=device, **paging
        )
        self.bias_type = self.features.pop("bias_type", "no_bias")
        self.layers = [self.module(qkv_format, "padding_causal", backend, n) for n in (1, 2)]
        self.whole = self.module("bshd", "causal", "unfused", 1)

    def module(self, qkv_format, mask, backend, layer):
        named = {"layer_number": layer, "backend": backend, **self.features}
        return te_attn.DotProductAttention(
            HEADS, HEAD_SIZE, KV_HEADS, qkv_format=qkv_format, attn_mask_type=mask, **named
        )

    def tokens(self, sequence, layer):
        generator = torch.Generator().manual_seed(2 * sequence + layer)
        tokens = torch.randn(MAX_LENGTH, HEADS + 2 * KV_HEADS, HEAD_SIZE, generator=generator)
        return tokens.to(self.device, self.dtype)

    def batch(self, pieces, spare=0):
        """Pieces [tokens, ...] in the decoder's format, with NaN for padding."""
        if self.format == "thd":
            tail = pieces[0].new_full((spare, *pieces[0].shape[1:]), math.nan)
            return torch.cat([*pieces, tail])
        rows = max(map(len, pieces)) + spare
        padded = pieces[0].new_full((len(pieces), rows, *pieces[0].shape[1:]), math.nan)
        for row, piece in zip(padded, pieces, strict=True):
            row[: len(piece)] = piece
        return padded if self.format == "bshd" else padded.transpose(0, 1)

    def attend(self, layer, tokens):
        qkv = tokens.split([HEADS, KV_HEADS, KV_HEADS], -2)
        named = {"core_attention_bias_type": self.bias_type, "inference_params": self.cache}
        return self.layers[layer](*qkv, **named)

    def expected(self, sequence, layer):
        qkv = self.tokens(sequence, layer)[None].double().split([HEADS, KV_HEADS, KV_HEADS], -2)
        return self.whole(*qkv, core_attention_bias_type=self.bias_type)[0]

    def check_step(self, step, spare=0, attend=None):
        self.cache.pre_step(step)
        ends = self.cache.sequences
        new = {name: slice(ends[name] - count, ends[name]) for name, count in step.items()}
        for layer in range(len(self.layers)):
            tokens = self.batch([self.tokens(name, layer)[new[name]] for name in step], spare)
            wanted = self.batch([self.expected(name, layer)[new[name]] for name in step], spare)
            out = (attend or self.attend)(layer, tokens)
            tolerance = 1e-5 if self.dtype == torch.float32 else 4e-3
            torch.testing.assert_close(out.double(), wanted.nan_to_num(), atol=tolerance, rtol=0)

    def snapshot(self):
        manager = self.cache.cache_manager
        tensors = [tensor for layer in manager.cache.values() for tensor in layer]
        tensors += [self.cache.cu_seqlens_q, self.cache.cu_seqlens_kv, manager.page_table]
        return list(self.cache.sequences.items()), [x.tolist() for x in tensors if x is not None]


# Sequences join, pause, change rows and finish; an id may come back as a new sequence.
SCHEDULES = st.lists(
    st.dictionaries(
        st.integers(0, 3), st.sampled_from([1, 1, 1, 0, 2, 5]), min_size=1, max_size=MAX_BATCH
    ),
    min_size=2,
    max_size=MAX_LENGTH // 5,
)
FEATURES = [{}, {"window_size": (3, 0)}, {"bias_type": "alibi"}, {"softmax_type": "off-by-one"}]


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=60, deadline=None)
@given(
    schedule=SCHEDULES,
    qkv_format=st.sampled_from(["bshd", "sbhd", "thd"]),
    page_size=st.sampled_from([None, None, 1, 3, 16]),
    features=st.sampled_from(FEATURES),
    backend=st.sampled_from([None, "unfused"]),
    spare=st.integers(0, 2),
)
def test_decoding_equals_the_full_forward(
    device, schedule, qkv_format, page_size, features, backend, spare
):
    paging = {"is_paged": page_size is not None, "page_size": page_size}
    decoder = Decoder(device, qkv_format, features, backend, **paging)
    for step in schedule:
        decoder.check_step(step, spare)


@pytest.mark.gpu
@pytest.mark.parametrize("qkv_format", ["bshd", "sbhd", "thd"])
def test_decoding_on_cudnn(qkv_format):
    decoder = Decoder("cuda", qkv_format, backend="fused")
    for step in ({0: 9, 1: 4}, {0: 1, 1: 1}, {1: 3, 2: 7}, {1: 1, 2: 0}):
        decoder.check_step(step)


@pytest.mark.parametrize("paging", PAGING)
@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({1: 1, 0: MAX_LENGTH}, "max_sequence_length"),
        (dict.fromkeys(range(4), 1), "max_batch_size"),
    ],
)
def test_a_step_that_does_not_fit_changes_nothing(paging, step, cause):
    decoder = Decoder(**paging)
    decoder.check_step({0: 5, 1: 3})
    before = decoder.snapshot()
    with pytest.raises(RuntimeError, match=f"the cache is full.*{cause}"):
        decoder.cache.pre_step(step)
    assert decoder.snapshot() == before
    decoder.check_step({0: 1, 1: 1})


def test_a_full_pool_of_pages_stays_intact_and_finished_pages_are_reused():
    decoder = Decoder(is_paged=True, page_size=4, total_num_pages=3)
    decoder.check_step({0: 8, 1: 4})
    before = decoder.snapshot()
    with pytest.raises(RuntimeError, match="needs 4 pages of 4 tokens, and total_num_pages is 3"):
        decoder.cache.pre_step({1: 5, 2: 1})
    assert decoder.snapshot() == before
    decoder.check_step({0: 0, 1: 0}, spare=1)
    decoder.check_step({2: 4, 1: 4})


@pytest.mark.gpu
@pytest.mark.parametrize("paging", [{}, {"is_paged": True, "page_size": 16}])
def test_a_captured_step_replays_as_sequences_grow_and_change(paging):
    decoder = Decoder("cuda", **paging)
    decoder.check_step({0: 14, 1: 3})
    decoder.check_step({0: 1, 1: 1})
    graphs = {}

    def replay(layer, tokens):
        if layer not in graphs:
            graph, static = torch.cuda.CUDAGraph(), tokens.clone()
            with torch.cuda.graph(graph):
                graphs[layer] = graph, static, decoder.attend(layer, static)
        graph, static, out = graphs[layer]
        static.copy_(tokens)
        graph.replay()
        return out

    for step in ({0: 1, 1: 1}, {0: 1, 1: 1}, {1: 1, 2: 1}, {2: 1, 1: 0}, {2: 1, 1: 1}):
        decoder.check_step(step, attend=replay)


@pytest.mark.parametrize("paging", PAGING)
def test_a_compiled_step_is_traced_once(paging):
    decoder = Decoder(**paging)
    decoder.check_step({0: 6, 1: 3})
    torch.compiler.reset()
    compiled = torch.compile(decoder.attend, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        decoder.check_step({0: 1, 1: 1}, attend=compiled)
        with torch.compiler.set_stance("fail_on_recompile"):
            for step in ({0: 1, 1: 1}, {1: 1, 2: 1}, {2: 0, 1: 1}):
                decoder.check_step(step, attend=compiled)


@pytest.mark.parametrize("paging", PAGING)
def test_the_state_that_callers_read(paging):
    decoder = Decoder(**paging)
    cache = decoder.cache
    with torch.inference_mode():
        decoder.check_step({0: 6, 1: 3})
    decoder.check_step({1: 2, 2: 4})
    assert (list(cache.sequences.items()), cache.batch_size) == ([(1, 5), (2, 4)], 2)
    assert cache.get_seqlens_pre_step().tolist() == [3, 0, 0]
    assert cache.cu_seqlens_q.tolist() == [0, 2, 6, 6]
    assert cache.cu_seqlens_kv.tolist() == [0, 5, 9, 9]
    keys, values = cache.convert_paged_to_nonpaged(1)
    assert keys.shape == (MAX_BATCH, MAX_LENGTH, KV_HEADS, HEAD_SIZE)
    assert torch.equal(torch.cat([keys, values], 2)[0, :5], decoder.tokens(1, 0)[:5, HEADS:])
    cache.reset()
    decoder.check_step({1: 2})
    assert cache.sequences == {1: 2}


def test_tensors_that_contradict_the_step_are_refused_and_may_be_given_again():
    decoder = Decoder()
    tokens = decoder.tokens(0, 0)[None, :3]
    with pytest.raises(RuntimeError, match="call pre_step"):
        decoder.attend(0, tokens)
    decoder.cache.pre_step({0: 3})
    with pytest.raises(ValueError, match=r"1 x 2 tokens, but pre_step announced \[3\]"):
        decoder.attend(0, tokens[:, :2])
    with pytest.raises(ValueError, match=r"float64 on cpu; the cache was made with dtype=torch"):
        decoder.attend(0, tokens.double())
    torch.testing.assert_close(decoder.attend(0, tokens)[0], decoder.expected(0, 0)[:3].float())


def test_layers_cannot_share_a_number_or_miss_the_prompt():
    decoder = Decoder()
    tokens = decoder.tokens(0, 0)[None, :1]
    decoder.layers[1].layer_number = 1
    decoder.cache.pre_step({0: 1})
    decoder.attend(0, tokens)
    with pytest.raises(ValueError, match="its own layer_number"):
        decoder.attend(1, tokens)
    decoder.layers[1].layer_number = 2
    decoder.cache.pre_step({0: 1})
    with pytest.raises(RuntimeError, match="layer 2 has no cache"):
        decoder.attend(1, tokens)


def test_autograd_may_be_on_but_a_backward_is_refused():
    decoder = Decoder()
    decoder.cache.pre_step({0: 2})
    out = decoder.attend(0, decoder.tokens(0, 0)[None, :2].requires_grad_())
    with pytest.raises(RuntimeError, match="inference_params has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_heads_kv": None}, "num_heads_kv is None"),
        ({"dtype": "bf16"}, "dtype is 'bf16'"),
        ({"is_paged": True}, "page_size is None"),
        ({"qkv_format": "bhsd"}, "qkv_format is 'bhsd'"),
        ({"custom_cache_manager": dict}, "custom_cache_manager"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"num_heads_kv": 2, "head_dim_k": 8, "dtype": torch.float32, "device": "cpu"}
    with pytest.raises((TypeError, ValueError), match=message):
        te_attn.InferenceParams(2, 16, **(arguments | change))


@pytest.mark.parametrize("paging", PAGING)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_decoding(paging, duplicate):
    decoder = Decoder(**paging)
    decoder.check_step({0: 8, 1: 8})
    decoder.cache = duplicate(decoder.cache)
    decoder.check_step({1: 1})
    decoder.check_step({2: 3, 1: 1})


@pytest.mark.parametrize("whole", [False, True])
def test_assigning_to_the_cache_reorders_beams_in_place(whole):
    decoder = Decoder()
    decoder.check_step({0: 8, 1: 8})
    manager = decoder.cache.cache_manager
    address = manager.cache[1][0].data_ptr()
    swapped = {layer: (k[[1, 0, 2]], v[[1, 0, 2]]) for layer, (k, v) in manager.cache.items()}
    if whole:
        manager.cache = swapped
    else:
        manager.cache[1], manager.cache[2] = swapped[1], swapped[2]
    decoder.cache.sequences.move_to_end(0)
    decoder.check_step({1: 1, 0: 1})
    assert manager.cache[1][0].data_ptr() == address


def test_a_cache_of_another_shape_cannot_be_assigned():
    decoder = Decoder()
    decoder.check_step({0: 8})
    layers = decoder.cache.cache_manager.cache
    k, v = layers[1]
    with pytest.raises(ValueError, match=r"cache\[1\] is assigned"):
        layers[1] = 0 * k, v[:1]
    decoder.check_step({0: 1})


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/decode.py"))["main"]()
    assert "matches the full forward" in capsys.readouterr().out
