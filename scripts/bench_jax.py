"""Times te_attn.jax beside `jax.nn.dot_product_attention(implementation="cudnn")` on a GPU.

    python scripts/bench_jax.py

Calls are causal and in bfloat16. "train" is the output and the gradients of q, k and v.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import te_attn.jax

ROUNDS, SECONDS_PER_ROUND = 9, 0.04
LARGEST_DISAGREEMENT = 0.02  # of a result's norm; bfloat16 explains a third of this
CONTESTANTS: dict[str, Callable[..., Any]] = {
    "te_attn": te_attn.jax.dot_product_attention,
    "cudnn": partial(jax.nn.dot_product_attention, implementation="cudnn"),
}


class Shape(NamedTuple):
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    layers: int = 1  # calls in one compiled function


SHAPES = {
    "gpt3-5b": Shape(4, 2048, 32, 32, 128),
    "llama3-8b": Shape(2, 8192, 32, 8, 128),
    "1x1024, one call": Shape(1, 1024, 12, 12, 64),
    "1x1024, 12 calls": Shape(1, 1024, 12, 12, 64, layers=12),
}
Row = tuple[str, dict[str, Callable[[], Any]]]


def prepare(name: str, shape: Shape, mode: str) -> Row:
    """Compiles both contestants, and checks that they agree."""
    batch, tokens, heads, kv_heads, head_size, layers = shape
    keys = iter(jax.random.split(jax.random.key(0), 4 * layers))
    counts = (heads, kv_heads, kv_heads, heads)
    inputs = [
        [jax.random.normal(next(keys), (batch, tokens, n, head_size), jnp.bfloat16) for n in counts]
        for _ in range(layers)
    ]

    def run(attention: Callable[..., Any], inputs: Any) -> list[Any]:
        results = []
        for q, k, v, dout in inputs:
            if mode == "train":
                out, backward = jax.vjp(partial(attention, is_causal=True), q, k, v)
                results += [out, *backward(dout)]
            else:
                results.append(attention(q, k, v, is_causal=True))
        return results

    calls: dict[str, Callable[[], Any]] = {
        who: partial(jax.jit(partial(run, attention)), inputs)
        for who, attention in CONTESTANTS.items()
    }
    for ours, theirs in zip(*(call() for call in calls.values()), strict=True):
        if not (share := _disagreement(ours, theirs)) < LARGEST_DISAGREEMENT:
            raise SystemExit(f"{name}: the results differ by {share:.3f} of their norm")
    return f"{name}, {mode}", calls


@jax.jit
def _disagreement(ours: jax.Array, theirs: jax.Array) -> jax.Array:
    ours, theirs = ours.astype(jnp.float32), theirs.astype(jnp.float32)
    return jnp.sqrt(jnp.square(ours - theirs).sum() / jnp.square(theirs).sum())


def seconds_per_call(call: Callable[[], Any], count: int) -> float:
    """With the calls queued one after another, as in a training loop."""
    start = time.perf_counter()
    for _ in range(count):
        results = call()
    jax.block_until_ready(results)
    return (time.perf_counter() - start) / count


def report(rows: list[Row]) -> None:
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}; microseconds, medians")
    print(f"{'':28}{'te_attn':>10}{'cudnn':>10}{'speed-up':>10}")
    for name, calls in rows:
        slowest = max(seconds_per_call(call, 3) for call in calls.values())
        count = max(round(SECONDS_PER_ROUND / slowest), 3)
        times: dict[str, list[float]] = {who: [] for who in calls}
        for _ in range(ROUNDS):  # in turns, so that both meet the same clocks
            for who, call in calls.items():
                times[who].append(1e6 * seconds_per_call(call, count))
        ours, theirs = map(statistics.median, times.values())
        print(f"{name:28}{ours:10.0f}{theirs:10.0f}{theirs / ours:9.2f}×", flush=True)


def prepare_all() -> list[Row]:
    return [prepare(*named, mode) for named in SHAPES.items() for mode in ("forward", "train")]


if __name__ == "__main__":
    if jax.default_backend() != "gpu":
        raise SystemExit("JAX finds no GPU here, and cuDNN needs one.")
    report(prepare_all())
