"""How far rounding can move each element of each result, in a tiled attention kernel.

The kernel that is modelled:

- sums products, and computes scores, exponentials and the log-sum-exp, in the wide type;
- rounds the probabilities P and the scores' gradient dS to the inputs' dtype to multiply by them;
- rounds its results, and may round parts of them (a block of keys, a head of a group) on the way;
- computes delta = dout . out from the rounded output, and P again from the log-sum-exp;
- with 16-bit inputs, sums on tensor cores, which truncate, and uses approximate exp2 and tanh.

Each rounding has a largest size. An element's *spread* is the root of the sum of their squares, to
first order. Rounding to nearest gives errors with a deviation of about 0.4 spreads.
"""

import math

from harness.reference import largest

# Largest relative errors: of a rounding to the dtype, of a step in the wide type, and of tanh.
UNITS = {
    "bf16": (2**-8, 2**-21, 2**-11),
    "fp16": (2**-11, 2**-21, 2**-11),
    "fp32": (2**-24, 2**-24, 2**-22),
    "fp64": (2**-51, 2**-51, 2**-50),  # the reference's own errors count too
}
FLOAT16_UNDERFLOW = 2**-25
FLUSHED = 1e-20  # more than is lost by flushing the least probabilities to zero
MOST_PARTS = 16  # of a result, each of which may underflow
SOFTMAX_STEPS = 4  # scaling, shifting, the exponential and the division


def spreads(case, data, solution, centres_keys=False):
    """By the results' names, and in their shapes.

    A kernel that centres keys subtracts from dq the error of a row's sum of dS, times some key.
    """
    model = _Model(case, solution)
    squares = model.forward_squares()
    if case.train:
        squares |= model.backward_squares(data, centres_keys)
    return {name: squares[name].sqrt() + FLUSHED for name in solution.results}


class _Model:
    """Names that end in `square` hold squared spreads, in the layouts of a `Solution`."""

    def __init__(self, case, solution):
        self.case, self.exact = case, solution
        self.unit, self.wide_unit, self.tanh_unit = UNITS[case.dtype]
        self.underflow = FLOAT16_UNDERFLOW if case.dtype == "fp16" else 0
        self.out = solution.results["out"].transpose(1, 2)
        self.weights = solution.probs * solution.dropout

        self.score_error = self._score_error()
        # What all of a row's probabilities have in common: the error of their sum.
        self.row_error = (solution.probs * self.score_error).sum(-1, keepdim=True)
        self.row_error += self.wide_unit * (SOFTMAX_STEPS + math.sqrt(case.seq_kv))
        self.row_error += solution.sink_probs * self._lse_rounding()
        self.weight_square = self._term_square(self.weights, case.seq_kv, self.underflow)
        self.weight_square += (self.weights * self.score_error).square()
        self.out_square = self.weight_square @ solution.v.square()
        self.out_square += (self.row_error * self.out).square()
        self.out_square += self._result_square(self.out, case.seq_kv)

    def forward_squares(self):
        exact = self.exact
        squares = {
            "out": self.out_square.transpose(1, 2),
            "lse": (self.row_error + self._lse_rounding()).square().squeeze(-1),
        }
        if self.case.max_logit:
            errors = self.score_error.masked_fill(exact.scores == -math.inf, 0)
            error = largest(errors.transpose(0, 1).flatten(1), empty=0)
            rounding = self._rounding(exact.results["max_logit"].nan_to_num(neginf=0))
            squares["max_logit"] = error.square() + rounding.square()
        return squares

    def backward_squares(self, data, centres_keys):
        case, exact, scale = self.case, self.exact, abs(self.case.softmax_scale)
        dout_square = exact.dout.square()
        delta = (exact.dout * self.out).sum(-1, keepdim=True)
        delta_square = (dout_square * self.out_square).sum(-1, keepdim=True)
        if case.lse:
            dlse = data.dlse.masked_fill(~data.real_q[:, None], 0)[..., None]
            delta, delta_square = delta - dlse, delta_square + (self.wide_unit * dlse).square()
        dprobs = exact.dout @ exact.v.mT
        dprobs_error = self._product_error(exact.dout, exact.v, dprobs)
        dscores = self.weights * dprobs - exact.probs * delta

        # An element of dS has errors of its own, and shares those of its row's sum and delta.
        # A kernel may round dS before or after it applies the scale.
        underflow = self.underflow / min(scale or 1, 1)
        own_square = self._term_square(dscores, max(case.seq_q, case.seq_kv), underflow)
        own_square += (dscores * self.score_error).square()
        own_square += (self.weights * dprobs_error).square()

        def shared_square(sum_of_dscores, sum_of_probs):
            return (self.row_error * sum_of_dscores).square() + delta_square * sum_of_probs.square()

        squares = {}
        if "dsink" in exact.results:
            error = self.row_error + self._lse_rounding() + self._sum_unit(case.batch * case.seq_q)
            terms = exact.sink_probs.square() * (delta_square + (error * delta).square())
            squares["dsink"] = terms.sum((0, 2, 3))
        if "dbias" in exact.results:
            dbias = exact.results["dbias"]
            rows = (*dscores.shape[:3], dbias.shape[3])
            terms = shared_square(dscores.sum_to_size(rows), exact.probs.sum_to_size(rows))
            terms = (terms + own_square.sum_to_size(rows)).sum_to_size(dbias.shape)
            count = dscores.numel() // max(dbias.numel(), 1)
            squares["dbias"] = terms * case.bias_scale**2 + self._result_square(dbias, count)

        probs = exact.probs
        if case.softcap:
            tanh = exact.capped / case.softcap
            slope = 1 - tanh.square()
            slope_error = 2 * tanh.abs() * self.capped_error / case.softcap + self.wide_unit
            own_square = own_square * slope.square() + (dscores * slope_error).square()
            own_square += (dscores * slope).abs().clamp(max=underflow).square()
            dscores, probs = dscores * slope, probs * slope
        dq = own_square @ exact.k.square() + shared_square(dscores @ exact.k, probs @ exact.k)
        if centres_keys:
            own, *shared = (x.sum(-1, keepdim=True) for x in (own_square, dscores, exact.probs))
            dq += (own + shared_square(*shared)) * largest(exact.k.square().mT, empty=0)[:, :, None]
        dk = (own_square + shared_square(dscores, probs)).mT @ exact.q.square()
        dv = (self.weight_square + (self.row_error * self.weights).square()).mT @ dout_square
        queries = case.seq_q * case.heads // case.kv_heads
        for name, square, count in (
            ("dq", dq * scale**2, case.seq_kv),
            ("dk", self._sum_groups(dk) * scale**2, queries),
            ("dv", self._sum_groups(dv), queries),
        ):
            squares[name] = square.transpose(1, 2) + self._result_square(exact.results[name], count)
        return squares

    def _score_error(self):
        """Of each score, which is also the relative error of its probability."""
        case, exact = self.case, self.exact
        error = abs(case.softmax_scale) * self._product_error(
            exact.q, exact.k, exact.q @ exact.k.mT
        )
        size = exact.capped.abs()
        if case.softcap:
            error = error * (1 - (size / case.softcap).square()) + self.tanh_unit * size
        self.capped_error = error
        # Adding a huge bias loses at most the product, and where float64 loses it too, nothing.
        added = (SOFTMAX_STEPS * self.wide_unit * exact.bias.abs()).minimum(size + 1)
        added = added.masked_fill(exact.scores == exact.bias, 0)
        # The backward subtracts the log-sum-exp, and keeps apart what a bias makes that lose.
        shift = exact.lse.abs().nan_to_num(posinf=0)
        if case.has_bias_tensor:
            shift = shift.minimum(largest(size, empty=0)[..., None] + 16)
        return error + added + SOFTMAX_STEPS * self.wide_unit * (size + shift + 1)

    def _lse_rounding(self):
        # So large a log-sum-exp comes from a bias, and must still leave room for its square.
        size = self.exact.lse.abs().nan_to_num(posinf=0).clamp(max=1e150)
        return SOFTMAX_STEPS * self.wide_unit * (size + 1)

    def _product_error(self, left, right, product):
        partial_sums = product.abs() + (left.square() @ right.square().mT).sqrt()
        return self._sum_unit(left.shape[-1]) * partial_sums

    def _sum_unit(self, count):
        return self.wide_unit * math.sqrt(count)

    def _rounding(self, tensor):
        return self.unit * tensor.abs() + self.underflow

    def _term_square(self, factors, count, underflow):
        """Of each of a sum's factors: it is rounded, and so is its part of the sum."""
        square = factors.square()
        relative = 2 * self.unit**2 + self._sum_unit(count) ** 2
        # A factor that underflows is lost whole, which is twice a rounding's usual share.
        return relative * square + 4 * square.clamp(max=underflow**2)

    def _result_square(self, result, count):
        """Of a sum: it is rounded, and equal terms would all have been rounded the same way."""
        rounding = 2 * self._rounding(result).square() + MOST_PARTS * self.underflow**2
        return rounding + (self._sum_unit(count) * result).square()

    def _sum_groups(self, by_query_head):
        groups = self.case.kv_heads
        return by_query_head.unflatten(1, (groups, self.case.heads // groups)).sum(2)
