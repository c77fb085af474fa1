"""Drawn score functions, and their gradients, against the same Python run in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import te_attn
from harness import score_reference, targets

# Steps are taken only on integers, which are exact, and no float can grow large or leave a domain.
INTEGERS = st.recursive(
    st.sampled_from(["b", "h", "q", "k", "(q - k)", "ids[b, k]", "(q + 3)"]),
    lambda each: st.builds(
        str.format,
        st.sampled_from(
            [
                *("({} + {})", "({} - {})", "({} % 5 * {})", "({} // 3)", "({} % -7)", "(-{})"),
                *("abs({})", "torch.minimum({}, {})", "torch.maximum({}, {})", "{}.clamp(-4, 9)"),
                *("({} & {})", "({} | {})", "({} ^ 6)", "({} >> 1)", "({} << 1)", "(~{})"),
                *("torch.fmod({}, 6)", "torch.div({}, -4, rounding_mode='trunc')", "{}.sign()"),
                *("(20 // ({}.abs() + 1))", "{}.long()", "({} / 4).floor().int()"),
                *("({} / 8).round().int()", "({} / 2).ceil().int()", "({} / 2).trunc().int()"),
            ]
        ),
        each,
        each,
    ),
    max_leaves=4,
)
CONDITIONS = st.recursive(
    st.builds(
        "({} {} {})".format, INTEGERS, st.sampled_from(["<", "<=", "==", "!=", ">=", ">"]), INTEGERS
    ),
    lambda each: st.builds(
        str.format,
        st.sampled_from(["({} & {})", "({} | {})", "({} ^ {})", "(~{})", "({} * {})"]),
        each,
        each,
    ),
    max_leaves=2,
)
ELEMENTS = st.sampled_from(["scalar", "slopes[h]", "pairs[q, k]", "pairs[q, 0]", "pairs[-1, k]"])
TABLE = st.builds("table[h, {} % 32 - 16]".format, INTEGERS)
FLOATS = st.recursive(
    st.one_of(
        st.just("s"), ELEMENTS, TABLE, st.builds("({} % 16).to(s.dtype).div(8)".format, INTEGERS)
    ),
    lambda each: st.builds(
        str.format,
        st.sampled_from(
            [
                *("({} + {})", "({} - 0.5 * {})", "({}.tanh() * {})", "({} / (1.5 + {}.abs()))"),
                *("torch.where({2}, {0}, {1})", "{0}.masked_fill({2}, -1.5)", "({0} * {2})"),
                *("torch.minimum({}, {})", "torch.maximum({}, {})", "{}.clamp(-0.7, 1.3)"),
                *("{}.relu()", "{}.sigmoid()", "{}.sin()", "{}.cos()", "{}.atan()", "{}.erf()"),
                *("{}.sin().exp()", "{}.sin().exp2()", "{}.sin().expm1()", "{}.abs().log1p()"),
                *("({}.abs() + 1).log()", "({}.abs() + 1).log2()", "({}.abs() + 1).log10()"),
                *("({}.square() + 1).sqrt()", "({} ** 2 + 1).rsqrt()", "(1 / ({} ** 2 + 1))"),
                *("(({}.abs() + 1) ** 0.7)", "(2 ** {}.sin())", "(1 - {})", "({} + {}.detach())"),
                *("F.softplus({})", "F.silu({})", "F.logsigmoid({})", "F.leaky_relu({}, 0.2)"),
            ]
        ),
        each,
        each,
        CONDITIONS,
    ),
    max_leaves=5,
)
EXPRESSIONS = st.builds("{} + s * {}".format, FLOATS, st.sampled_from([1, 0.5]))


def function_of(expression):
    """Takes the captured tensors, and gives the score function."""
    names = {"torch": torch, "F": torch.nn.functional}
    return eval(
        f"lambda scalar, slopes, table, pairs, ids: lambda s, b, h, q, k: {expression}", names
    )


def check(target, dtype, expression, lengths, head_size, causal, learns):
    torch.manual_seed(0)
    (seq_q, seq_kv), device = lengths, target.device
    shapes = [(2, seq_q, 4, head_size), *[(2, seq_kv, 2, head_size)] * 2]
    qkv = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]
    wide = torch.promote_types(dtype, torch.float32)
    captured = [
        torch.randn((), device=device, dtype=wide),
        torch.randn(4, device=device, dtype=wide),
        torch.randn(16, 4, device=device, dtype=wide).T,
        torch.randn(seq_q, seq_kv, device=device).to(dtype),
    ]
    captured = [each.requires_grad_(learns) for each in captured]
    captured.append(torch.randint(9, (2, seq_kv), device=device))
    visible = torch.ones(lengths, dtype=torch.bool, device=device).tril() if causal else None

    def attend(q, k, v, score_fn):
        mask_type = "causal" if causal else "no_mask"
        return te_attn.attention(
            q, k, v, qkv_format="bshd", attn_mask_type=mask_type, score_fn=score_fn
        )

    with target.active():
        score_reference.assert_matches(
            attend, function_of(expression), qkv, captured, visible=visible
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@settings(max_examples=60)
@given(EXPRESSIONS, st.sampled_from([(1, 9), (13, 13), (20, 7)]), st.booleans(), st.booleans())
def test_the_fallback(dtype, expression, lengths, causal, learns):
    check(targets.AUTO_CPU, dtype, expression, lengths, 16, causal, learns)


@targets.on([*targets.FLASH_FAMILIES, targets.UNFUSED_GPU])
@settings(max_examples=5)  # each compiles its kernels
@given(
    EXPRESSIONS,
    st.sampled_from([(200, 200), (3, 300), (333, 129)]),
    st.sampled_from([64, 128]),
    st.booleans(),
)
def test_the_gpu(target, expression, lengths, head_size, causal):
    check(target, torch.bfloat16, expression, lengths, head_size, causal, learns=True)
