// Turns finished float32 sums into a gradient.
#pragma once

#include "flash/tile/recentring.cuh"

namespace te_attn::flash {

// 16 rows of one head of one sequence, which a warp rounds kColumns columns at a time.
template <typename Element, int kColumns>
struct StripOfSums {
  const Params& params;
  const GradientSums& sums;
  const Side& side;
  int batch, head;
  int first_row;  // in the sequence
  int64_t scratch_row;

  // `part` counts through the parts of every head.
  TE_DEVICE Fragment<kColumns> load(int part, int column) const {
    const auto* values = reinterpret_cast<const float4*>(sums.strip_at(part, scratch_row, column));
    Fragment<kColumns> loaded;
    TE_UNROLL
    for (int i = 0; i < kColumns / 8; ++i) {
      const bool exists = column + 8 * i < sums.width;
      const float4 four = exists ? __ldcg(values + 32 * i + lane_index()) : float4{};
      float* const value = loaded.value + 4 * i;
      value[0] = four.x, value[1] = four.y, value[2] = four.z, value[3] = four.w;
    }
    return loaded;
  }

  TE_DEVICE Fragment<kColumns> add_parts(int column) const {
    Fragment<kColumns> total = load(head * sums.parts, column);
    TE_NO_UNROLL
    for (int part = 1; part < sums.parts; ++part) {
      const Fragment<kColumns> terms = load(head * sums.parts + part, column);
      TE_UNROLL
      for (int i = 0; i < kColumns / 2; ++i) total.value[i] += terms.value[i];
    }
    return total;
  }

  // The one part of dq, with the precise backward's correction.
  TE_DEVICE Fragment<kColumns> recentred(int column) const {
    Fragment<kColumns> dq = load(head, column);
    const int row = first_row + lane_row();
    const Side keys = side_of(params, batch, true);
    const Sequence sequence{side, keys};
    const Band band = sequence.keys_of_queries(params.problem);
    const int diagonal = sequence.diagonal(params.problem);
    const float* remainders = dq_remainder_of(params, side, batch, head, row);
    Centres<Element, kColumns> centres;
    centres.load(params, keys, params.group.quotient(head),
                 {nearest_key(band, diagonal, row), nearest_key(band, diagonal, row + 8)}, column);
    centres.subtract_from(dq, {__ldcg(remainders), __ldcg(remainders + 8)});
    return dq;
  }

  template <bool kMayHaveHoles>
  TE_DEVICE void store(const Fragment<kColumns>& total, float scale, const Tensor& gradient,
                       int column) const {
    const int row = first_row + lane_row();
    const auto scale_of = [&](int row) { return side.is_real<kMayHaveHoles>(row) ? scale : 0; };
    const auto result = to_result<Element>(total, {scale_of(row), scale_of(row + 8)});
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      store_row(result, half, side.row_of<Element>(gradient, row + 8 * half, head) + column,
                row + 8 * half < side.real.end ? gradient.size[3] - column : 0);
    }
  }
};

}  // namespace te_attn::flash
