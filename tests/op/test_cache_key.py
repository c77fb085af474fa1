"""A call with a known key skips the checks. What was called before must never change an outcome."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import te_attn
from harness import targets
from te_attn import backends
from te_attn._torch.arguments import call as checked_call
from te_attn._torch.op import cache

every_flash = targets.on([targets.FLASH_CPU, targets.SM90])


def tensors(target, dtype=torch.bfloat16, seed=0, shape=(16, 2, 4, 64)):
    generator = torch.Generator().manual_seed(seed)
    made = [torch.randn(shape, generator=generator) for _ in "qkv"]
    return [tensor.to(target.device, dtype).requires_grad_() for tensor in made]


def outcome(call):
    try:
        results = call()
    except (TypeError, ValueError) as error:
        return [type(error), str(error)]
    results = results if isinstance(results, tuple) else (results,)
    return [(type(x), x.dtype, x.requires_grad, x.detach().cpu().tolist()) for x in results]


def assert_independent(one, other):
    """Each has an outcome of its own, and the same after the other as alone."""
    alone = {}
    for call in (one, other):
        cache.entries.clear()
        alone[call] = outcome(call)
    assert alone[one] != alone[other]
    for earlier, later in ((one, other), (other, one)):
        cache.entries.clear()
        assert outcome(earlier) == outcome(earlier) == alone[earlier]
        assert outcome(later) == alone[later]


@pytest.fixture
def checks(monkeypatch):
    """Lists the calls whose tensors are checked."""
    calls = []
    read = checked_call.read_qkv
    monkeypatch.setattr(checked_call, "read_qkv", lambda *a: calls.append(1) or read(*a))
    return calls


@every_flash
def test_second_call_is_not_checked_and_has_its_own_results(target, checks):
    module = te_attn.DotProductAttention(4, 64, softmax_type="learnable", return_max_logit=True)
    module.to(target.device)

    def step(seed):
        q, k, v = tensors(target, seed=seed)
        bias = (q[None, :, 0, :, :16].transpose(1, 2).detach() / 4).contiguous().requires_grad_()
        out, max_logit = module(
            q, k, v, core_attention_bias_type="post_scale_bias", core_attention_bias=bias
        )
        leaves = (q, k, v, bias, module.softmax_offset)
        return out, max_logit, *torch.autograd.grad(out.square().sum(), leaves)

    with target.active():
        assert_independent(lambda: step(0), lambda: step(1))
    assert len(checks) == 4  # one each time that the cache was empty
    assert module.last_selection.backend == "flash"


def under(context):
    def call(attend, q, k, v):
        with context(q.device.type):
            return attend(q, k, v)

    return call


class OpCount(TorchDispatchMode):
    ours = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.ours += function.namespace == "te_attn"
        return function(*arguments, **keywords or {})


def counted(attend, q, k, v):
    with OpCount() as count:
        out = attend(q, k, v)
    assert count.ours == 1
    return -out


def with_tangent(attend, q, k, v):
    with forward_ad.dual_level(), te_attn.use_backend(None):
        dual = forward_ad.make_dual(q, torch.ones_like(q))
        return forward_ad.unpack_dual(attend(dual, k, v)).tangent.clone()


def lazy_zeros(like):
    longer = (like.shape[0] + 1, *like.shape[1:])
    return torch._efficientzerotensor(longer, dtype=like.dtype, device=like.device)[1:]


def other_strides(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


class Subclass(torch.Tensor):
    pass


CHANGES = {
    "no_grad": under(lambda _: torch.no_grad()),
    "inference_mode": under(lambda _: torch.inference_mode()),
    "autocast": under(lambda kind: torch.autocast(kind, torch.float16)),
    "dispatch_mode": counted,
    "tangent": with_tangent,
    "detached": lambda attend, *qkv: attend(*(x.detach() for x in qkv)),
    "negated": lambda attend, q, k, v: attend(q, k, torch._neg_view(v)),
    "lazy_zeros": lambda attend, q, k, v: attend(q, k, lazy_zeros(v).requires_grad_()),
    "subclass": lambda attend, q, k, v: attend(q.as_subclass(Subclass), k, -v),
    "strides": lambda attend, q, k, v: attend(q, k, other_strides(-v)),
    "misaligned": lambda attend, q, k, v: attend(q, k, misaligned(-v)),
    "shorter": lambda attend, q, k, v: attend(q, k[:9], v[:9]),
    "one_tensor_twice": lambda attend, q, k, v: attend(q, k, k),
    "dtype": lambda attend, q, k, v: attend(q, k, v.half()),
    "meta": lambda attend, q, k, v: attend(q, k, torch.cat([v, v]).to("meta")[16:]),
    "sparse": lambda attend, q, k, v: attend(q, k, v.to_sparse()),
    "list": lambda attend, q, k, v: attend(q, k, [v]),
    "packed": lambda attend, q, k, v: attend(q, kv_layer=k),
}


@every_flash
@pytest.mark.parametrize("change", CHANGES)
def test_call_with_other_arguments_is_not_mistaken_for_a_known_one(target, change):
    qkv = tensors(target)
    with target.active():
        for attend in (te_attn.attention, te_attn.DotProductAttention(4, 64)):
            assert_independent(
                lambda attend=attend: attend(*qkv),
                lambda attend=attend: CHANGES[change](attend, *qkv),
            )


@every_flash
def test_autocast_to_another_dtype_casts(target):
    qkv = tensors(target)

    def call(dtype):
        with torch.autocast(target.device, dtype):
            return te_attn.attention(*qkv)

    with target.active():
        assert_independent(lambda: call(torch.bfloat16), lambda: call(torch.float16))


@every_flash
def test_tensors_given_as_one_may_part(target):
    q, k, v = tensors(target)
    with target.active():
        assert_independent(lambda: te_attn.attention(k, k, k), lambda: te_attn.attention(q, k, v))


@every_flash
@pytest.mark.parametrize("as_given", [int, torch.tensor])
def test_number_is_read_anew_even_from_a_tensor(target, as_given):
    q, kv = tensors(target)[0], tensors(target, shape=(16, 2, 2, 2, 64))[0]

    def call(axis):
        return te_attn.attention(q, kv_layer=kv, qkv_interleave_dim=as_given(axis))

    with target.active():
        assert_independent(lambda: call(-3), lambda: call(-2))


@targets.on(targets.FLASH_FAMILIES)
@pytest.mark.parametrize("as_given", [int, torch.tensor])
def test_packed_call_follows_its_lengths(target, as_given):
    qkv = tensors(target, shape=(300, 4, 64))

    def call(*ends):
        lengths = torch.tensor([0, *ends], dtype=torch.int32, device=target.device)
        longest = as_given(int(lengths.diff().max()))
        return te_attn.attention(
            *qkv,
            qkv_format="thd",
            attn_mask_type="padding_causal",
            cu_seqlens_q=lengths,
            cu_seqlens_kv=lengths,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
        )

    with target.active():
        assert_independent(lambda: call(100, 200, 300), lambda: call(10, 20, 300))
        assert_independent(lambda: call(280, 290, 300), lambda: call(10, 20, 300))


@pytest.mark.parametrize(
    ("attribute", "value"),
    [
        ("hidden_size_per_attention_head_k", 32),
        ("num_gqa_groups_per_partition", 2),
        ("tp_size", 2),
        ("softmax_type", "off-by-one"),
        ("softmax_scale", 0.5),
        ("attn_mask_type", "no_mask"),
        ("qkv_format", "bshd"),
        ("return_max_logit", True),
    ],
)
def test_module_follows_its_attributes(attribute, value):
    qkv = tensors(targets.FLASH_CPU)
    usual, changed = te_attn.DotProductAttention(4, 64), te_attn.DotProductAttention(4, 64)
    setattr(changed, attribute, value)
    assert_independent(lambda: usual(*qkv), lambda: changed(*qkv))


def test_known_call_still_warns(checks):
    qkv, mask = tensors(targets.FLASH_CPU), torch.ones(16, 16, dtype=torch.bool)
    for attend in (te_attn.attention, te_attn.DotProductAttention(4, 64)):
        with pytest.warns(UserWarning, match="not read"):
            attend(*qkv, mask)
    with pytest.warns(UserWarning, match="not read"):
        te_attn.DotProductAttention(4, 64)(*qkv, mask)
    with pytest.warns(UserWarning, match="not read"):
        te_attn.attention(*qkv, mask)
    assert len(checks) == 2


class Ones(backends.Backend):
    name = "ones"

    def forward(self, problem, inputs, outputs):
        outputs.out.fill_(1)

    def backward(self, *arguments):
        raise NotImplementedError


def test_known_call_goes_to_a_backend_registered_since():
    qkv = tensors(targets.FLASH_CPU)

    def call_with_ones():
        with contextlib.ExitStack() as stack:
            backends.register(Ones())
            stack.callback(backends.unregister, "ones")
            return te_attn.attention(*qkv)

    assert_independent(lambda: te_attn.attention(*qkv), call_with_ones)


def test_known_call_follows_the_demand_for_determinism():
    module, qkv = te_attn.DotProductAttention(4, 64), tensors(targets.FLASH_CPU)
    try:
        for wanted in (False, False, True, False):
            torch.use_deterministic_algorithms(wanted)
            module(*qkv)
            assert module.last_selection.problem.deterministic == wanted
    finally:
        torch.use_deterministic_algorithms(False)


def test_cache_is_bounded_and_holds_nothing_of_the_caller(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 10)
    cache.entries.clear()
    module, (q, k, v) = te_attn.DotProductAttention(4, 64), tensors(targets.FLASH_CPU)
    for length in range(1, 17):
        module(q, k[:length], v[:length]).sum().backward()
    assert 0 < len(cache.entries) <= 10
    references = [weakref.ref(thing) for thing in (module, q, k, v)]
    del module, q, k, v
    gc.collect()
    assert not any(reference() is not None for reference in references)


def ints(target, *values):
    return torch.tensor(values, device=target.device)


def bools(target, *shape):
    return torch.rand(shape, device=target.device) < 0.3


KINDS = {
    "dropout": lambda _: {"attention_dropout": 0.2},
    "padding mask": lambda t: {
        "attn_mask_type": "padding",
        "attention_mask": bools(t, 2, 1, 1, 16),
    },
    "pair of masks": lambda t: {
        "attn_mask_type": "padding",
        "attention_mask": [bools(t, 2, 32)[:, ::2], bools(t, 2, 16)],
    },
    "int64 lengths": lambda t: {"cu_seqlens_q": ints(t, 0, 9, 25)},
    "2-D mask": lambda t: {"attn_mask_type": "arbitrary", "attention_mask": bools(t, 16, 16)},
    "prepared mask": lambda t: {
        "attn_mask_type": "arbitrary",
        "attention_mask": te_attn.prepare_mask(bools(t, 16, 16)),
    },
    "default slopes": lambda _: {"core_attention_bias_type": "alibi"},
    "given slopes": lambda t: {
        "core_attention_bias_type": "alibi",
        "alibi_slopes": torch.rand(4, device=t.device).half(),
    },
    "sink": lambda t: {"softmax_offset": torch.randn(4, device=t.device).bfloat16()},
}


@every_flash
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_call_is_checked_once(target, checks, kind):
    def step(seed):
        torch.manual_seed(seed)
        qkv = tensors(target, torch.float32, seed)
        with torch.autocast(target.device, torch.bfloat16):
            out = te_attn.attention(*qkv, **KINDS[kind](target))
        return out, *torch.autograd.grad(out.square().sum(), qkv)

    with target.active(deterministic=True):
        assert_independent(lambda: step(0), lambda: step(1))
    assert len(checks) == 4


def decoding_step(target, length, masking, tensor_format="bshd", heads=4):
    torch.manual_seed(length)
    q, k, v = (
        torch.randn(2, rows, heads, 64, device=target.device).bfloat16()
        for rows in (1, length, length)
    )
    keywords = {
        "none": {"attn_mask_type": "causal_bottom_right", "window_size": (40, 0)},
        "padding": {"attn_mask_type": "padding", "attention_mask": bools(target, 2, 1, 1, length)},
        "mask": {"attn_mask_type": "arbitrary", "attention_mask": bools(target, 1, length)},
        "bias": {
            "attn_mask_type": "no_mask",
            "core_attention_bias_type": "post_scale_bias",
            "core_attention_bias": torch.randn(2, 1, 1, length, device=target.device),
        },
    }[masking]
    qkv = [x.transpose(0, 1) if tensor_format == "sbhd" else x for x in (q, k, v)]
    return qkv, keywords | {"qkv_format": tensor_format}


@every_flash
@pytest.mark.parametrize("tensor_format", ["bshd", "sbhd"])
@pytest.mark.parametrize("masking", ["none", "padding", "mask", "bias"])
def test_decoding_steps_share_plans_and_give_their_own_bits(target, checks, masking, tensor_format):
    module, lengths = te_attn.DotProductAttention(4, 64), [*range(60, 135), 2047, 2048, 4095, 2049]

    def step(length):
        qkv, keywords = decoding_step(target, length, masking, tensor_format)
        return module(*qkv, **keywords), module.last_selection.problem

    with target.active():
        warm = [step(length) for length in lengths]
        assert len(checks) == 5  # one for each power of two
        for length, (out, problem) in zip(lengths, warm, strict=True):
            cache.entries.clear()
            cold, its_problem = step(length)
            assert torch.equal(out, cold) and problem == its_problem and problem.seq_kv == length


def test_size_that_only_equalled_the_key_length_is_still_checked():
    def step(length, sinks, values):
        (q, k, v), keywords = decoding_step(targets.FLASH_CPU, length, "none", heads=9)
        return te_attn.attention(q, k, v[:, :values], softmax_offset=torch.ones(sinks), **keywords)

    step(9, 9, 9)
    for _ in range(2):
        with pytest.raises(ValueError, match="softmax_offset has shape"):
            step(10, 10, 10)
        with pytest.raises(ValueError, match="value_layer has shape"):
            step(10, 9, 9)
        step(11, 9, 11)


def test_registered_backend_is_asked_about_each_key_length():
    class OnlyTen(Ones):
        rules = (lambda problem, _: None if problem.seq_kv == 10 else "it takes 10 keys",)

    module, chosen = te_attn.DotProductAttention(4, 64), []
    backends.register(OnlyTen())
    try:
        for length in (9, 10, 11):
            qkv, keywords = decoding_step(targets.FLASH_CPU, length, "none")
            module(*qkv, **keywords)
            chosen.append(module.last_selection.backend)
    finally:
        backends.unregister("ones")
    assert chosen == ["flash", "ones", "flash"]
