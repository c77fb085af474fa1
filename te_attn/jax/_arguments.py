"""The front ends' checks. Each error names the argument, what came and what was expected."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from te_attn.jax._call import Arrays, statistics_dtype

_DTYPES = ("bfloat16", "float16", "float32", "float64")
_WIDEST_WINDOW = 1 << 29  # as good as unbounded, and safe to add positions to
_KINDS: dict[str, Any] = {
    "floating-point": "real floating",
    "integer": "integral",
    "real": ("real floating", "integral"),
    "bool": "bool",
}


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (numbers.Integral, np.bool_)):
        raise TypeError(f"{name} is {_described(value)}; expected True or False")
    return bool(value)


def integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, (bool, jax.core.Tracer)) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {_described(value)}; expected an integer")
    if operator.index(value) < least:
        raise ValueError(f"{name} is {value}; expected at least {least}")
    return operator.index(value)


def real(name: str, value: Any, least: float = -math.inf, below: float = math.inf) -> float:
    is_array = isinstance(value, (Array, np.ndarray, np.generic)) and value.shape == ()
    if isinstance(value, (bool, jax.core.Tracer)) or not (
        is_array or isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{name} is {_described(value)}; expected a number")
    if not (math.isfinite(value) and least <= value < below):
        raise ValueError(f"{name} is {value}; expected a finite number in [{least}, {below})")
    return float(value)


def _described(value: object) -> str:
    return "traced, and must be static" if isinstance(value, jax.core.Tracer) else repr(value)


def array(name: str, value: Any, kind: str) -> Array:
    try:
        found = jnp.asarray(value) if value is not None else None
    except (TypeError, ValueError):
        found = None
    if found is None:
        raise TypeError(f"{name} is of type {type(value).__name__}; expected an array")
    if not jnp.isdtype(found.dtype, _KINDS[kind]):
        raise TypeError(f"{name} has dtype {found.dtype}; expected one that is {kind}")
    return found


def shaped(name: str, value: Array, *shapes: tuple[int, ...]) -> Array:
    if value.shape not in shapes:
        raise ValueError(
            f"{name} has shape {value.shape}; expected {' or '.join(map(str, shapes))}"
        )
    return value


def matrices(q: Array, k: Array, v: Array) -> Arrays:
    """Each is [*batch, rows, heads, head size]."""
    if q.dtype.name not in _DTYPES or not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"query, key and value have dtypes {q.dtype}, {k.dtype} and {v.dtype}; "
            f"expected the same one of {', '.join(_DTYPES)}"
        )
    if min(q.ndim, k.ndim, v.ndim) < 4 or 0 in (*q.shape[-2:], *k.shape[-2:], *v.shape[-2:]):
        raise ValueError(
            f"query, key and value have shapes {q.shape}, {k.shape} and {v.shape}; "
            "expected [batch, tokens, heads, head size], with some heads of some size"
        )
    shaped("key", k, (*q.shape[:-3], *k.shape[-3:-1], q.shape[-1]))
    shaped("value", v, (*k.shape[:-1], v.shape[-1]))
    if q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"query has {q.shape[-2]} heads; expected a multiple of key's {k.shape[-2]}"
        )
    return {"q": q, "k": k, "v": v}


def per_score(name: str, value: Array, arrays: Arrays) -> Array:
    """With the leading axes that it lacks."""
    *batch, rows, heads, _ = arrays["q"].shape
    full = (*batch, heads, rows, arrays["k"].shape[-3])
    pairs = zip(value.shape[::-1], full[::-1], strict=False)
    if value.ndim > len(full) or any(size not in (1, whole) for size, whole in pairs):
        raise ValueError(f"{name} has shape {value.shape}; expected one that broadcasts to {full}")
    return jnp.expand_dims(value, range(len(full) - value.ndim))


def bias(value: Any, arrays: Arrays) -> Array:
    """In the inputs' dtype if it has that, and otherwise in that of the scores."""
    found, dtype = array("bias", value, "real"), arrays["q"].dtype
    found = found if found.dtype == dtype else found.astype(statistics_dtype(dtype))
    return per_score("bias", found, arrays)


def lengths(name: str, value: Any, *shapes: tuple[int, ...]) -> Array:
    found = shaped(name, array(name, value, "integer"), *shapes)
    if jnp.iinfo(found.dtype).max > (most := jnp.iinfo(jnp.int32).max):
        found = jnp.clip(found, max(jnp.iinfo(found.dtype).min, -1), most)  # or it might wrap
    return found.astype(jnp.int32)


def window(name: str, bounds: Any, is_causal: bool) -> tuple[int, int]:
    """As `Problem` holds it, from two inclusive bounds. A bound of None is none."""
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        raise TypeError(f"{name} is {_described(bounds)}; expected a pair, (left, right)")
    left, right = (_WIDEST_WINDOW if n is None else integer(name, n, 0) for n in bounds)
    left, right = (n if n < _WIDEST_WINDOW else -1 for n in (left, right))
    return left, 0 if is_causal else right


def scale(name: str, value: Any, arrays: Arrays) -> float:
    """The kernels take a static one, so a traced one is multiplied into `arrays`' queries."""
    q = arrays["q"]
    if isinstance(value, jax.core.Tracer):
        wide = statistics_dtype(q.dtype)
        factor = shaped(name, jnp.asarray(value), ()).astype(wide)
        arrays["q"] = (q.astype(wide) * factor).astype(q.dtype)
        return 1.0
    return 1 / math.sqrt(q.shape[-1]) if value is None else real(name, value)


def dropout(name: str, rate: Any, rng: Any) -> float:
    if (rate := real(name, rate, 0, 1)) and not isinstance(rng, (Array, np.ndarray)):
        kind = ValueError if rng is None else TypeError
        raise kind(f"{name} is {rate}, and dropout_rng is {rng!r}; expected a PRNG key")
    return rate
