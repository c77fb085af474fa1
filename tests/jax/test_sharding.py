"""Sharded calls and rings on four CPU devices give what one device gives, and gather nothing."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_tools import assert_close, in_float32, normal, qkv, with_gradients

from te_attn._core.options import Options
from te_attn.jax import (
    _primitives,
    _ring,
    dot_product_attention,
    from_balanced_order,
    to_balanced_order,
)
from te_attn.jax._call import Call, Pass, Ring

DROPOUT = {"dropout_rate": 0.25, "dropout_rng": np.array([0, 7], np.uint32)}
BY_BATCH_AND_HEAD = P("data", None, "model")
MODES = ["automatic", "explicit", "shard_map"]


def make_mesh(mode, **sizes):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    shape = tuple(sizes.values())
    return jax.make_mesh(shape, tuple(sizes), (kind,) * len(sizes), devices=jax.devices("cpu"))


def run_sharded(function, mode, mesh, arrays, specs):
    """The result and gradients, and the compiled program. The result is sharded as the query."""
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=tuple(specs), out_specs=specs[0])
    arrays = jax.device_put(list(arrays), [NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(function)).lower(*arrays).compile()
        return compiled(*arrays), compiled.as_text()


def assert_no_gather(program):
    assert "all-gather" not in program and "all-to-all" not in program


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kv_heads", [2, 1])
def test_by_batch_and_head(mode, kv_heads):
    dropout = {} if mode == "shard_map" else DROPOUT  # there a shard is a call of its own

    def attend(q, k, v, bias, sinks):
        return dot_product_attention(q, k, v, bias, sinks=sinks, is_causal=True, **dropout)

    arrays = [*qkv(4, kv_heads=kv_heads), normal(16, 16), normal(4)]
    kv_spec = BY_BATCH_AND_HEAD if kv_heads > 1 else P("data")
    specs = [BY_BATCH_AND_HEAD, kv_spec, kv_spec, P(), P("model")]
    results, program = run_sharded(attend, mode, make_mesh(mode, data=2, model=2), arrays, specs)
    assert_close(results, jax.jit(with_gradients(attend))(*arrays))
    assert_no_gather(program)
    assert "batch=2" in program and "heads=2" in program


@pytest.mark.parametrize("mode", ["automatic", "explicit"])
def test_vmap_and_segments_stay_sharded(mode):
    ids = np.sort(np.random.default_rng(0).integers(0, 3, (2, 16)))
    attend = jax.vmap(partial(dot_product_attention, segment_ids=ids, max_segments=3, **DROPOUT))
    mesh, specs = make_mesh(mode, data=2, model=2), [P("model", "data")] * 3
    results, program = run_sharded(attend, mode, mesh, qkv(2, 2), specs)
    assert_close(results, jax.jit(with_gradients(attend))(*qkv(2, 2)))
    assert_no_gather(program)


@pytest.mark.parametrize("mode", ["automatic", "explicit"])
def test_what_cannot_stay_sharded_is_gathered(mode):
    attend = partial(dot_product_attention, is_causal=True)
    specs = [P(None, "data", "model"), P(None, "data"), P(None, "data")]
    arrays = qkv(1, heads=6, kv_heads=3)
    results, _ = run_sharded(attend, mode, make_mesh(mode, data=2, model=2), arrays, specs)
    assert_close(results, jax.jit(with_gradients(attend))(*arrays))


def test_sharding_that_starts_inside_the_program():
    def attend(*arrays):
        return dot_product_attention(*jax.lax.with_sharding_constraint(arrays, BY_BATCH_AND_HEAD))

    with jax.set_mesh(make_mesh("automatic", data=2, model=2)):
        program = jax.jit(attend).lower(*qkv(4)).compile().as_text()
    assert "batch=2" in program and "kv_heads=1" in program


def test_calls_that_differ_only_in_options_are_different_programs():
    """Else a persistent cache that ignores the partitioner's address would confuse them."""
    mesh = make_mesh("automatic", data=4)
    arrays = jax.device_put(qkv(4), NamedSharding(mesh, P("data")))

    def constants(**keywords):
        text = jax.jit(partial(dot_product_attention, **keywords)).lower(*arrays).as_text()
        return [line for line in text.splitlines() if "constant" in line]

    assert constants(is_causal=True) == constants(is_causal=True) != constants(is_causal=False)


IDS = np.array([[1] * 3 + [2] * 20 + [3] * 9, [1] * 17 + [2] * 15])
LENGTHS = {"query_seq_lengths": np.array([32, 9]), "key_value_seq_lengths": np.array([21, 9])}


@pytest.mark.parametrize(
    ("mode", "is_balanced", "keywords"),
    [
        ("shard_map", True, {"is_causal": True, **DROPOUT}),
        ("shard_map", False, {"is_causal": True, "local_window_size": 9}),
        ("automatic", False, {"alibi_slopes": normal(4) ** 2, "softcap": 3.0, **LENGTHS}),
        ("explicit", False, {"is_causal": True, "segment_ids": IDS, "max_segments": 3}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else None,
)
def test_ring(mode, is_balanced, keywords):
    def attend(q, k, v, sinks, **ring):
        return dot_product_attention(q, k, v, sinks=sinks, **keywords, **ring)

    arrays = [*qkv(2, rows=32), normal(4)]
    out, (*gradients, dsinks) = jax.jit(with_gradients(attend))(*arrays)
    if is_balanced:
        reorder = partial(jax.tree.map, lambda x: to_balanced_order(x, 4))
        arrays[:3], out, gradients = reorder((arrays[:3], out, gradients))
    ring = partial(attend, context_parallel_axis="cp", context_parallel_load_balanced=is_balanced)
    specs = [P(None, "cp")] * 3 + [P()]
    results, program = run_sharded(ring, mode, make_mesh(mode, cp=4), arrays, specs)
    assert_close(results, (out, (*gradients, dsinks)))
    assert "collective-permute" in program
    gathers = [line for line in program.splitlines() if " all-gather(" in line]
    assert all("= s32" in line for line in gathers)  # only segment ids


def test_a_balanced_ring_beside_sharded_heads():
    ring = {"context_parallel_axis": "cp", "context_parallel_load_balanced": True}
    attend = partial(dot_product_attention, local_window_size=(11, 5), max_segments=3, **DROPOUT)
    arrays, reorder = qkv(2, rows=32), partial(jax.tree.map, lambda x: to_balanced_order(x, 2))
    results, _ = run_sharded(
        partial(attend, segment_ids=reorder(IDS), **ring),
        "automatic",
        make_mesh("automatic", cp=2, model=2),
        reorder(arrays),
        [P(None, "cp", "model")] * 3,
    )
    expected = jax.jit(with_gradients(partial(attend, segment_ids=IDS)))(*arrays)
    assert_close(results, reorder(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [(-1, 0), (-1, -1)], ids=["causal", "full"])
def test_a_ring_of_gpu_kernels(window):
    """One GPU stands for two: a mapped axis has the same collectives as a mesh's."""
    call, ring = Call(Options(scale=0.125, window=window)), Ring("cp", 2, True, True)

    def on_device(q, k, v):
        def run(primitive, results, arrays):
            step = Pass(call, (), results, frozenset("qkv"))
            return _ring.run(step, ring, partial(_primitives._bind, primitive), arrays)

        arrays = {"q": q, "k": k, "v": v}
        arrays |= run(_primitives.forward_p, ("out", "lse", "lse_residual"), arrays)
        arrays["dout"] = jnp.cos(3 * arrays["out"] + 1)
        gradients = run(_primitives.backward_p, ("dq", "dk", "dv"), arrays)
        return arrays["out"], tuple(gradients.values())

    arrays = qkv(2, rows=512, size=64, dtype=jnp.bfloat16)
    whole = partial(jax.nn.dot_product_attention, is_causal=window[1] == 0)
    spread = partial(jax.tree.map, lambda x: to_balanced_order(x, 2).reshape(2, 2, 256, -1, 64))
    assert_close(
        jax.jit(lambda *x: jax.vmap(on_device, 1, 1, "cp")(*spread(x)))(*arrays),
        jax.jit(lambda *x: spread(in_float32(with_gradients(whole))(*x)))(*arrays),
    )


def test_the_balanced_order():
    ordered = to_balanced_order(jnp.arange(8), 2, axis=0)
    assert ordered.tolist() == [0, 1, 6, 7, 2, 3, 4, 5]
    assert from_balanced_order(ordered, 2, axis=0).tolist() == list(range(8))
    with pytest.raises(ValueError, match="8 tokens; expected a multiple of 6"):
        to_balanced_order(jnp.arange(8), 3, axis=0)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"context_parallel_axis": "tp"}, r"is 'tp'; expected one of \('cp',\)"),
        ({"context_parallel_load_balanced": True}, "12 tokens; this ring needs a multiple of 8"),
        ({"precise": True}, "cannot be precise"),
        ({"bias": normal(12, 12)}, "does not take a bias"),
        ({"segment_ids": np.ones((1, 12), int)}, "without max_segments"),
    ],
)
def test_what_a_ring_refuses(keywords, message):
    attend = partial(dot_product_attention, **{"context_parallel_axis": "cp"} | keywords)
    with jax.set_mesh(make_mesh("automatic", cp=4)), pytest.raises(ValueError, match=message):
        jax.eval_shape(attend, *qkv(1, rows=12))
