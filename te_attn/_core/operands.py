"""Every tensor of a call: one table of the operands, and the views that backends take of them."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

Tensor = Any  # of whichever framework makes the call


class Operand(NamedTuple):
    """One row of the table."""

    rank: int  # of its view. It may be stored with more or fewer axes of size 1
    dtype: str  # a name; "own"; or "input", "input or float32" or "statistic", which follow q's
    contiguous: bool = True
    gradient: bool = False
    per_key: bool = False  # its last axis runs over the keys, or has size 1
    # For an operand that `Inputs` has no field for. A backend that declares this feature gets the
    # operand as a keyword argument, and its gradient as one with a "d" in front.
    feature: str = ""


_MATRIX = Operand(4, "input", contiguous=False, gradient=True)
_PER_SCORE = Operand(4, "bool", contiguous=False, per_key=True)
_LENGTHS = Operand(1, "int32")
_DESCALE = Operand(2, "float32", contiguous=False, feature="e4m3")
_CAPTURED = Operand(4, "own", contiguous=False, gradient=True, feature="score_function")


class Operands(NamedTuple):
    """The tensors of a call as its caller stores them, on one device. `Inputs` describes each.

    The op's schema, the conversions, the gradients and the kernels' arguments all derive from this
    table. Exported programs hold its order, so a new row goes at the end.
    """

    q: Annotated[Tensor, _MATRIX] = None  # in `Options.q_format`
    k: Annotated[Tensor, _MATRIX] = None  # None where `Options.packing` puts it in another
    v: Annotated[Tensor, _MATRIX] = None
    bias: Annotated[Tensor, _PER_SCORE._replace(dtype="input or float32", gradient=True)] = None
    sink: Annotated[Tensor, Operand(1, "statistic", gradient=True)] = None
    mask: Annotated[Tensor, _PER_SCORE] = None
    packed_mask: Annotated[Tensor, Operand(1, "int32")] = None
    slopes: Annotated[Tensor, Operand(2, "float32")] = None
    seed: Annotated[Tensor, Operand(1, "int64")] = None
    page_table: Annotated[Tensor, Operand(2, "int32")] = None
    q_cu_seqlens: Annotated[Tensor, _LENGTHS] = None
    q_starts: Annotated[Tensor, _LENGTHS] = None
    q_padding: Annotated[Tensor, Operand(2, "bool")] = None
    q_offsets: Annotated[Tensor, _LENGTHS] = None
    kv_cu_seqlens: Annotated[Tensor, _LENGTHS] = None
    kv_starts: Annotated[Tensor, _LENGTHS] = None
    kv_padding: Annotated[Tensor, Operand(2, "bool", per_key=True)] = None
    kv_offsets: Annotated[Tensor, _LENGTHS] = None
    # What an e4m3 input is multiplied by. They broadcast to [batch, kv_heads], and None is 1.
    q_descale: Annotated[Tensor, _DESCALE] = None
    k_descale: Annotated[Tensor, _DESCALE] = None
    v_descale: Annotated[Tensor, _DESCALE] = None
    # The tensors that a score function reads, by slot.
    captured_0: Annotated[Tensor, _CAPTURED] = None
    captured_1: Annotated[Tensor, _CAPTURED] = None
    captured_2: Annotated[Tensor, _CAPTURED] = None
    captured_3: Annotated[Tensor, _CAPTURED] = None
    captured_4: Annotated[Tensor, _CAPTURED] = None
    captured_5: Annotated[Tensor, _CAPTURED] = None
    captured_6: Annotated[Tensor, _CAPTURED] = None
    captured_7: Annotated[Tensor, _CAPTURED] = None
    mask_blocks: Annotated[Tensor, Operand(4, "int32")] = None
    mask_bits: Annotated[Tensor, Operand(3, "int64")] = None
    mask_order: Annotated[Tensor, Operand(4, "int32")] = None


TABLE: dict[str, Operand] = {
    name: hint.__metadata__[0] for name, hint in Operands.__annotations__.items()
}
PLACES = {name: place for place, name in enumerate(TABLE)}
DIFFERENTIABLE = tuple(name for name, operand in TABLE.items() if operand.gradient)
BY_KEYWORD = tuple(name for name, operand in TABLE.items() if operand.feature)
CAPTURED = tuple(name for name, operand in TABLE.items() if operand is _CAPTURED)
pick_differentiable = itemgetter(*(PLACES[name] for name in DIFFERENTIABLE))


class Rows(NamedTuple):
    """Which rows of the query side, or of the key side, are real. All contiguous.

    Values are never read on the host, so backends clamp them to the tensors' sizes.
    """

    cu_seqlens: Tensor = None  # int32 [batch + 1]; real rows come first
    starts: Tensor = None  # thd only, int32 [batch + 1]; None means cu_seqlens
    padding: Tensor = None  # bool [batch, seq], True hides; never with cu_seqlens
    offsets: Tensor = None  # int32 [batch], >= 0: position of row 0 in the whole sequence


class Inputs(NamedTuple):
    """The operands as a backend sees them. Each but q, k and v may be None.

    q, k and v are views [batch, seq, heads, d] with any strides. A thd buffer is
    [1, tokens, heads, d], and a paged cache [pages, page_size, heads, d].
    """

    q: Tensor
    k: Tensor
    v: Tensor
    q_rows: Rows = Rows()
    kv_rows: Rows = Rows()
    bias: Tensor = None  # 4-D, broadcasts to [batch, heads, seq_q, seq_kv]
    mask: Tensor = None  # bool, True hides; shaped as the bias may be
    packed_mask: Tensor = None  # `mask` as prepared beforehand for flash
    slopes: Tensor = None  # float32 [1 or batch, heads]; always given for ALiBi
    sink: Tensor = None  # [heads], in the statistics' dtype
    seed: Tensor = None  # int64 [2], given when there is dropout
    page_table: Tensor = None  # int32 [batch, pages per sequence]
    # In place of `mask`, for a backend that declares "block_mask". See _torch/block_mask.py.
    mask_blocks: Tensor = None
    mask_bits: Tensor = None
    mask_order: Tensor = None


class Outputs(NamedTuple):
    """Uninitialised tensors that a forward fills completely.

    Statistics are contiguous [batch, heads, seq_q], or [1, heads, tokens] for thd, in float32
    (float64 for float64 inputs).
    """

    out: Tensor  # shaped as q with v's head size; dense in the caller's format
    lse: Tensor  # -inf for a row that is not real, or that has neither a key nor a sink
    # With a bias tensor: what rounding lse lost, so that a probability is
    # exp(score - lse - lse_residual) even when the whole row is biased by finfo.min. Flash and
    # unfused get it for any call that needs a gradient, to stay exact at very large scores.
    lse_residual: Tensor = None
    row_max: Tensor = None  # for max logit: the largest visible score, or -inf


class Results(NamedTuple):
    """What a forward allocates: `Outputs`, with the heads of `out` merged, and then later ones."""

    out: Tensor
    lse: Tensor
    lse_residual: Tensor = None
    row_max: Tensor = None
    # What rounding took from `out`, with its shape and dtype: for `precise` in 16 bits, with a
    # gradient. A backend that declares that feature gets its view as a keyword, in both passes.
    out_residual: Tensor = None


class Gradients(NamedTuple):
    """Uninitialised tensors that a backward fills completely.

    dq, dk and dv have a contiguous last axis, and may be slices of one packed buffer.
    """

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor = None  # contiguous, with the bias's shape and dtype
    dsink: Tensor = None


_ROW_NAMES = [f"{side}_{name}" for side in ("q", "kv") for name in Rows._fields]


def nest(operands: Sequence[Tensor]) -> Inputs:
    """Operands that are views already, as a backend takes them."""
    named = dict(zip(TABLE, operands, strict=True))
    for side in ("q", "kv"):
        named[f"{side}_rows"] = Rows(*[named[f"{side}_{name}"] for name in Rows._fields])
    return Inputs(*[named[name] for name in Inputs._fields])


def flatten(inputs: Inputs) -> Operands:
    named = dict(zip(Inputs._fields, inputs, strict=True))
    return Operands(**row_operands(named.pop("q_rows"), named.pop("kv_rows")), **named)


def row_operands(q_rows: Rows, kv_rows: Rows) -> dict[str, Tensor]:
    return dict(zip(_ROW_NAMES, (*q_rows, *kv_rows), strict=True))
