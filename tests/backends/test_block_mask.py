"""A `BlockMask` must hide what the dense mask that it stands for hides, on every backend."""

import pickle

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

import te_attn
from harness.targets import FLASH_CPU, FLASH_FAMILIES, OWN_BACKENDS, UNFUSED_CPU, on
from te_attn._torch.block_mask import hidden_scores, make_tables

pytestmark = pytest.mark.filterwarnings("ignore:.*flex_attention")


def causal(batch, head, q, k):
    return q >= k


def window_and_first(batch, head, q, k):
    return (q >= k) & ((q - k < 100) | (k < 4))


def by_batch_and_head(batch, head, q, k):
    return ((q // 70 + k // 150 + head) % 3 == batch) & (q % 97 != 0)


DOCUMENTS = torch.arange(2 * 450).view(2, 450) // 70


def same_document(batch, head, q, k):
    return (DOCUMENTS[batch, q] == DOCUMENTS[batch, k]) | (DOCUMENTS[0][k] == 1)


def nothing(batch, head, q, k):
    return q < 0


def window_blocks(length, window, device):
    """A window with the first 4 keys, listed by hand: torch would evaluate every score."""
    rows = torch.arange(length // 128, device=device, dtype=torch.int32)[:, None]
    behind = rows - torch.arange(window // 128 + 1, device=device, dtype=torch.int32)
    indices = torch.cat((behind, torch.zeros_like(rows)), 1)[None, None]
    counts = (rows[:, 0] + 1).clamp(max=indices.shape[3])[None, None]

    def mask_mod(batch, head, q, k):
        return (q >= k) & ((q - k < window) | (k < 4))

    return BlockMask((length, length), counts, indices, *[None] * 6, (128, 128), mask_mod)


def dense(block_mask):
    tables = make_tables(block_mask)
    return hidden_scores(tables.blocks, tables.bits, *block_mask.seq_lengths)


def inputs(device, batch, seq_q, seq_kv, heads=(4, 2), size=64):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    shapes = (seq_q, heads[0]), (seq_kv, heads[1]), (seq_kv, heads[1])
    return [
        torch.randn(batch, *shape, size, device=device, dtype=dtype, requires_grad=True)
        for shape in shapes
    ]


def attend(qkv, mask, **options):
    options = {"qkv_format": "bshd", **options}
    return te_attn.attention(*qkv, attn_mask_type="arbitrary", attention_mask=mask, **options)


def assert_same_as_dense(qkv, prepared, hidden, **options):
    results = []
    for mask in (prepared, prepared, hidden):  # the second call finds its plan in the cache
        out = attend(qkv, mask, **options)
        results.append((out, *torch.autograd.grad(out.float().square().sum(), qkv)))
    for got in results[:2]:
        assert torch.equal(got[0], results[2][0])
        # Atomics add in any order.
        step = torch.finfo(got[0].dtype).eps
        torch.testing.assert_close(got[1:], results[2][1:], rtol=2 * step, atol=1e-4)


@pytest.mark.parametrize("block_size", [128, 64, (16, 48), 100, (256, 32)], ids=str)
@pytest.mark.parametrize("mask_mod", [window_and_first, by_batch_and_head, same_document, nothing])
def test_the_tables_hold_the_mask(mask_mod, block_size):
    sizes = 2, 3, 333, 450
    block_mask = create_block_mask(mask_mod, *sizes, device="cpu", BLOCK_SIZE=block_size)
    assert torch.equal(dense(block_mask), ~create_mask(mask_mod, *sizes, device="cpu"))


@pytest.mark.parametrize("size", [32, 96, 128])
def test_only_listed_blocks_show_and_full_ones_are_not_masked(size):
    def lists(counts, indices):
        return torch.tensor([[counts]]).int(), torch.tensor([[indices]]).int()

    partial = lists([1, 0, 2], [[0, 2, 1], [1, 0, 2], [2, 1, 0]])
    full = lists([1, 1, 0], [[2, 0, 1], [0, 1, 2], [0, 1, 2]])
    block_mask = BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=size, mask_mod=causal)
    kinds = torch.tensor([[1, 0, 2], [2, 0, 0], [0, 1, 1]])
    kinds = kinds.repeat_interleave(size, 0).repeat_interleave(size, 1)
    assert torch.equal(~dense(block_mask)[0, 0], (kinds == 2) | (kinds == 1).tril())


def test_bits_are_kept_once_for_each_distinct_partial_block():
    tables = make_tables(window_blocks(16384, 1024, "cpu"))
    assert tables.bits.shape[1] <= 5
    outliers, *key_tiles = tables.order[0, 1, 0].tolist()
    assert (outliers, key_tiles[0]) == (1, 0) and sorted(key_tiles) == list(range(256))


@on(OWN_BACKENDS)
@pytest.mark.parametrize(
    ("mask_mod", "sizes", "options"),
    [
        (window_and_first, (1, 1, 700, 700), {}),
        (by_batch_and_head, (2, 4, 300, 517), {}),
        (by_batch_and_head, (2, 4, 300, 517), {"window_size": (150, 33), "softcap": 5.0}),
        (by_batch_and_head, (2, 4, 3, 1100), {}),
        (by_batch_and_head, (2, 4, 50, 60), {}),
        (nothing, (1, 1, 200, 200), {}),
    ],
)
def test_a_block_mask_gives_what_its_dense_mask_does(target, mask_mod, sizes, options):
    with target.active():
        block_mask = create_block_mask(mask_mod, *sizes, device=target.device)
        hidden = ~create_mask(mask_mod, *sizes, device=target.device)
        qkv = inputs(target.device, 2, *sizes[2:])
        assert_same_as_dense(qkv, te_attn.prepare_mask(block_mask), hidden, **options)


@on(OWN_BACKENDS)
def test_each_packed_sequence_starts_at_the_masks_corner(target):
    with target.active():
        sizes = 3, 4, 300, 300
        block_mask = create_block_mask(by_batch_and_head, *sizes, device=target.device)
        bounds = torch.tensor([0, 300, 301, 500], dtype=torch.int32, device=target.device)
        qkv = [x[0] for x in inputs(target.device, 1, 500, 500)]
        options = {"qkv_format": "thd", "cu_seqlens_q": bounds, "cu_seqlens_kv": bounds}
        assert_same_as_dense(qkv, te_attn.prepare_mask(block_mask), dense(block_mask), **options)


@on(FLASH_FAMILIES)
@pytest.mark.parametrize("backward", ["one_pass", "two_pass"])
@pytest.mark.parametrize("size", [64, 128])
def test_long_hidden_stretches_are_jumped_and_outliers_run_first(target, backward, size):
    with target.active(backward=backward):
        block_mask = window_blocks(20480, 256, "cuda")
        position = torch.arange(20480, device="cuda", dtype=torch.int16)
        hidden = ~block_mask.mask_mod(0, 0, position[:, None], position)
        qkv = inputs("cuda", 2, 20480, 20480, (3, 3), size)
        assert_same_as_dense(qkv, te_attn.prepare_mask(block_mask), hidden)


@pytest.mark.gpu
def test_a_window_with_first_tokens_at_262144_takes_under_a_gibibyte(much_gpu_memory):
    length = 262144
    qkv = [x.detach() for x in inputs("cuda", 1, length, length, (4, 4), 128)]
    block_mask = window_blocks(length, 1024, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = attend(qkv, te_attn.prepare_mask(block_mask), backend="flash")
    assert torch.cuda.max_memory_allocated() - before < 1 << 30
    q, k, v = (x[0].transpose(0, 1).double() for x in qkv)
    keys = [*range(4), *range(length - 1024, length)]
    last = (q[:, -1:] @ k[:, keys].mT / 128**0.5).softmax(-1) @ v[:, keys]
    torch.testing.assert_close(out[0, -1].flatten().double(), last.flatten(), atol=2e-3, rtol=1e-2)


@on([UNFUSED_CPU, FLASH_CPU])
def test_it_is_compiled_pickled_and_transformed(target):
    block_mask = create_block_mask(window_and_first, 1, 1, 150, 150, device="cpu")
    prepared = pickle.loads(pickle.dumps(te_attn.prepare_mask(block_mask)))
    qkv = inputs("cpu", 1, 150, 150)
    with target.active():
        expected = attend(qkv, dense(block_mask))
        compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled(qkv, prepared), expected)
    gradient = torch.func.grad(lambda q: attend([q, *qkv[1:]], prepared).square().sum())(qkv[0])
    wanted = torch.autograd.grad(expected.square().sum(), qkv[0])[0]
    torch.testing.assert_close(gradient, wanted, atol=1e-4, rtol=1e-4)


def test_mistakes_are_named():
    block_mask = create_block_mask(causal, 1, 1, 1, 100, device="cpu")
    prepared = te_attn.prepare_mask(block_mask)
    with torch.no_grad():
        attend(inputs("cpu", 1, 1, 100), prepared)
        with pytest.raises(ValueError, match=r"attention_mask has shape \[1, 1, 1, 100\]"):
            attend(inputs("cpu", 1, 1, 101), prepared)
    with pytest.raises(TypeError, match=r"is a BlockMask; expected te_attn\.prepare_mask"):
        attend(inputs("cpu", 1, 1, 100), block_mask)
    block_mask.mask_mod = lambda batch, head, q, k: q - k
    with pytest.raises(TypeError, match=r"mask_mod returns torch\.int64"):
        te_attn.prepare_mask(block_mask)
