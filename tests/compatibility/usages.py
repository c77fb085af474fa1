"""What a user does with each stored thing: once before it is written, and again when loaded."""

import torch

import te_attn

HEADS, KV_HEADS, HEAD_SIZE, TOKENS = 4, 2, 8, 6
PAGING = {"unpaged": {}, "paged": {"is_paged": True, "page_size": 4}}
TUNED_SHAPE = (37, 1, 3, 24)  # of q, k and v


def values(*shape, phase=0):
    """Varied numbers that depend on no random generator."""
    count = torch.Size(shape).numel()
    return (torch.arange(count, dtype=torch.float64).square() + phase).sin().float().view(shape)


def qkv(*rows, phase=0):
    heads = (HEADS, KV_HEADS, KV_HEADS)
    return tuple(values(*rows, h, HEAD_SIZE, phase=phase + n) for n, h in enumerate(heads))


def hidden():
    return values(TOKENS, TOKENS) > 0.5


def make_module():
    """Most settings differ from their defaults, so that losing one changes the result."""
    settings = {"window_size": (3, 0), "softmax_scale": 0.7, "softcap": 2.0}
    settings |= {"softmax_type": "learnable", "return_max_logit": True, "attention_dropout": 0.5}
    module = te_attn.DotProductAttention(HEADS, HEAD_SIZE, KV_HEADS, qkv_format="bshd", **settings)
    return module.eval()


def with_gradients(function, *inputs):
    """The function's results, then the gradients of its inputs and parameters."""
    inputs = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    leaves += function.parameters() if isinstance(function, torch.nn.Module) else []
    results = function(*inputs)
    gradients = torch.autograd.grad(results[0], leaves, values(*results[0].shape))
    return [tensor.detach() for tensor in (*results, *gradients)]


def use_module(module):
    return with_gradients(module, *qkv(2, TOKENS))


def use_mask(mask):
    return te_attn.attention(*qkv(TOKENS, 2), mask, attn_mask_type="arbitrary")


class Masked(torch.nn.Module):
    def forward(self, q, k, v, mask, bias, sink):
        return te_attn.attention(
            *(q, k, v, mask),
            attn_mask_type="arbitrary",
            core_attention_bias_type="pre_scale_bias",
            core_attention_bias=bias,
            softmax_offset=sink,
            return_lse=True,
        )


class Packed(torch.nn.Module):
    def forward(self, q, kv, lengths, starts):
        return te_attn.attention(
            q,
            kv_layer=kv,
            qkv_format="thd",
            attn_mask_type="padding_causal",
            core_attention_bias_type="alibi",
            cu_seqlens_q=lengths,
            cu_seqlens_kv=lengths,
            cu_seqlens_q_padded=starts,
            cu_seqlens_kv_padded=starts,
            max_seqlen_q=4,
            max_seqlen_kv=4,
            return_lse=True,
        )


def program_inputs(name):
    if name == "module":
        return qkv(2, TOKENS)
    if name == "masked":
        return *qkv(TOKENS, 2), hidden(), values(1, HEADS, TOKENS, TOKENS), values(HEADS)
    q, k, v = qkv(8)
    lengths, starts = torch.tensor([[0, 3, 7], [0, 4, 8]], dtype=torch.int32).unbind()
    return q, torch.stack([k, v], 1), lengths.clone(), starts.clone()


def use_program(name, program):
    """The packed one is exported for inference, which has an op of its own."""
    if name == "packed":
        return list(program(*program_inputs(name)))
    return with_gradients(program, *program_inputs(name))


def make_cache(kind):
    sizes = (3, 16, KV_HEADS, HEAD_SIZE, torch.float32)
    return te_attn.InferenceParams(*sizes, device="cpu", **PAGING[kind])


def decode(cache, steps):
    """The outputs of two layers at each step."""
    settings = {"qkv_format": "bshd", "attn_mask_type": "padding_causal"}
    layers = [
        te_attn.DotProductAttention(HEADS, HEAD_SIZE, KV_HEADS, layer_number=number, **settings)
        for number in (1, 2)
    ]
    outputs = []
    for step in steps:
        cache.pre_step(step)
        for layer in layers:
            phase = layer.layer_number + sum(cache.sequences.values())
            new = qkv(len(step), max(step.values()), phase=phase)
            outputs.append(layer(*new, inference_params=cache))
    return outputs


def use_cache(cache):
    """One sequence finishes, so that another changes its row, and a new one starts."""
    return decode(cache, [{"b": 1}, {"c": 3, "b": 2}, {"c": 1, "b": 1}])


def tuned_selection():
    module, q = te_attn.DotProductAttention(*TUNED_SHAPE[2:]), values(*TUNED_SHAPE)
    module(q, q, q)
    return module.last_selection
