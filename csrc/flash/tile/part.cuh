// A piece of one row's output over some of its keys, and how such pieces are joined and finished.
#pragma once

#include "flash/tile/finished_row.cuh"
#include "flash/tile/fragment.cuh"

namespace te_attn::flash {

// Four columns of an unnormalised output. With a sum of 0 it saw no key, and may hold anything.
struct Part {
  float4 out;
  float max, sum;

  TE_DEVICE static Part empty() { return {{}, -kInfinity, 0}; }

  // Adds part_at(i) for each i under `count`, which is at most kMost. Their loads overlap.
  template <int kMost, typename PartAt>
  TE_DEVICE void add(int count, float log2_unit, PartAt part_at) {
    Part parts[kMost + 1];
    parts[kMost] = *this;
    float top = max;
    TE_UNROLL
    for (int i = 0; i < kMost; ++i) {
      parts[i] = i < count ? part_at(i) : empty();
      top = fmaxf(top, parts[i].max);
    }
    *this = {{}, top, 0};
    TE_UNROLL
    for (const Part& part : parts) {
      if (part.sum == 0) continue;
      const float weight = part.max == top ? 1 : fast_exp2((part.max - top) * log2_unit);
      out = {fmaf(part.out.x, weight, out.x), fmaf(part.out.y, weight, out.y),
             fmaf(part.out.z, weight, out.z), fmaf(part.out.w, weight, out.w)};
      sum = fmaf(part.sum, weight, sum);
    }
  }

  // Leaves it in the SplitScratch, for merge_splits.
  TE_DEVICE void store(const Params& params, int64_t index, int column) const {
    *reinterpret_cast<float4*>(params.parts.out + index * params.problem.head_v + column) = out;
    if (column == 0) params.parts.max[index] = max, params.parts.sum[index] = sum;
  }
  TE_DEVICE static Part load(const Params& params, int64_t index, int column) {
    return {*reinterpret_cast<float4*>(params.parts.out + index * params.problem.head_v + column),
            params.parts.max[index], params.parts.sum[index]};
  }

  // Writes the output and statistics of a row whose keys this covers.
  template <typename Element>
  TE_DEVICE void finish(const Params& params, const Side& queries, int row, int head,
                        int column) const {
    const bool real = queries.is_real<true>(row);
    const float scale = finish_row(params, queries, row, head, max, sum, sink_of(params, head),
                                   real && column == 0);
    if (!real && column == 0) clear_statistics(params, queries, row, head);
    const auto write = [&](const Tensor& tensor, const float4& values) {
      Element* target = queries.row_of<Element>(tensor, row, head) + column;
      if constexpr (kIsFloat32<Element>) {
        *reinterpret_cast<float4*>(target) = values;
        return float4{};
      } else {
        const uint2 words{pack_pair<Element>(values.x, values.y),
                          pack_pair<Element>(values.z, values.w)};
        *reinterpret_cast<uint2*>(target) = words;
        const float2 low = unpack_pair<Element>(words.x), high = unpack_pair<Element>(words.y);
        return float4{values.x - low.x, values.y - low.y, values.z - high.x, values.w - high.y};
      }
    };
    const float4 scaled{out.x * scale, out.y * scale, out.z * scale, out.w * scale};
    const float4 lost = write(params.outputs.out, real && scale != 0 ? scaled : float4{});
    if (params.outputs.out_residual) write(params.outputs.out_residual, lost);
  }
};

}  // namespace te_attn::flash
