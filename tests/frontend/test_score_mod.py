"""Transformer Engine's callbacks, which build on a cuDNN graph."""

import enum

import pytest
import torch

import te_attn
from harness import score_reference, targets

DataType = enum.Enum("data_type", "FLOAT INT32 BOOLEAN")  # as cudnn.data_type
anywhere = targets.on([targets.AUTO_CPU, targets.AUTO_GPU])


def inputs(target=targets.AUTO_CPU):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if target.is_gpu else torch.float32
    return [
        x.requires_grad_() for x in torch.randn(3, 2, 20, 4, 64, device=target.device).to(dtype)
    ]


def attend(*qkv, **keywords):
    module = te_attn.DotProductAttention(4, 64, qkv_format="bshd", attn_mask_type="no_mask")
    return module(*qkv, **keywords)


def check(target, expected, run=attend, **keywords):
    score_reference.assert_matches(
        lambda q, k, v, _: run(q, k, v, **keywords), lambda: expected, inputs(target)
    )


def index(graph, tensor, axis):
    positions = graph.gen_index(input=tensor, axis=axis)
    positions.set_data_type(DataType.INT32)
    return positions


def hide_the_future(graph, tensor, tensors):
    rows, columns = index(graph, tensor, 2), index(graph, tensor, 3)
    is_past = graph.cmp_le(input=columns, comparison=rows, compute_data_type=DataType.BOOLEAN)
    is_past.set_data_type(DataType.BOOLEAN)
    return graph.binary_select(input0=tensor, input1=tensors["fill"], mask=is_past)


@anywhere
def test_mask_by_selection_with_scalars_on_the_cpu(target):
    for fill in (-1e9, -2.0):
        check(
            target,
            lambda s, b, h, q, k, fill=fill: torch.where(k <= q, s, fill),
            score_mod=hide_the_future,
            score_mod_tensors={"fill": torch.full((1, 1, 1, 1), fill)},
            score_mod_bprop=hide_the_future,
            score_mod_bprop_tensors={"fill": torch.zeros(1, 1, 1, 1)},
        )


def add_scaled_distance(graph, score, tensors):
    distance = graph.sub(index(graph, score, 3), index(graph, score, 2), name="distance")
    halves = graph.div(a=distance, b=tensors["two"], compute_data_type=DataType.INT32)
    return graph.add(a=score, b=graph.mul(a=halves, b=tensors["slopes"])).set_name("biased")


@anywhere
@pytest.mark.parametrize("compiled", [False, True])
def test_tensors_broadcast_and_get_no_gradient(target, compiled):
    torch.compiler.reset()
    slopes = torch.rand(4, 1, 20, device=target.device, requires_grad=True)
    module = te_attn.DotProductAttention(4, 64, qkv_format="bshd", attn_mask_type="no_mask")
    keywords = {"score_mod": add_scaled_distance}
    keywords["score_mod_tensors"] = {"slopes": slopes, "two": torch.tensor(2)}
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    check(
        target, lambda s, b, h, q, k: s + ((k - q) / 2).trunc() * slopes[h, 0, k], run, **keywords
    )
    run(*inputs(target), **keywords).sum().backward()
    assert slopes.grad is None


class Cap:
    """Its backward reads what its forward left behind."""

    def forward(self, graph, score, tensors):
        self.ratio = graph.div(a=score, b=tensors["cap"], compute_data_type=DataType.FLOAT)
        return graph.mul(a=graph.tanh(input=self.ratio), b=tensors["cap"])

    def backward(self, graph, gradient, tensors):
        return graph.tanh_backward(loss=gradient, input=self.ratio)


@anywhere
@pytest.mark.parametrize("bprop", ["given", "derived", "identity"])
def test_bprop_is_honoured_and_is_otherwise_derived(target, bprop):
    cap = Cap()
    callbacks = {"given": cap.backward, "derived": None, "identity": lambda _, dp, __: dp}

    def expected(s, *_):
        capped = 0.75 * (s / 0.75).tanh()
        return s + (capped - s).detach() if bprop == "identity" else capped

    tensors = {"cap": torch.tensor(0.75)}
    check(
        target,
        expected,
        score_mod=cap.forward,
        score_mod_bprop=callbacks[bprop],
        score_mod_tensors=tensors,
    )


def add_bias(graph, score, tensors):
    return graph.add(a=score, b=tensors["bias"])


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"score_mod_bprop": add_bias}, ValueError, "^score_mod_bprop is set"),
        ({"score_mod_tensors": {"a": torch.ones(1)}}, ValueError, "^score_mod_tensors is set"),
        (
            {"score_mod": add_bias, "score_mod_bprop_tensors": {"a": 1}},
            ValueError,
            "^score_mod_bprop_tensors",
        ),
        ({"score_mod": add_bias, "score_fn": add_bias}, ValueError, "^score_fn is set"),
        ({"score_mod": True}, TypeError, "^score_mod is True"),
        ({"score_mod": lambda *_: 1.0}, TypeError, "^score_mod returns 1.0"),
        ({"score_mod": lambda graph, s, _: graph.matmul(s, s)}, AttributeError, "graph.matmul"),
        ({"score_mod": add_bias, "score_mod_tensors": {"bias": 1}}, TypeError, "dict of tensors"),
        (
            {"score_mod": add_bias, "score_mod_tensors": {"bias": torch.ones(20, 19)}},
            ValueError,
            r"has shape \[20, 19\]",
        ),
    ],
)
def test_an_error_names_the_cause(keywords, error, message):
    with pytest.raises(error, match=message):
        attend(*inputs(), **keywords)
