// What the backward knows of a query, and the two forms in which scratch holds it.
//
// A probability is exp2((score - base) * log2_unit - shift). For scores of ordinary size the base
// is merged into the shift, which leaves one multiply-add. For large ones that would round away
// what matters, so a tile that has any takes its masked path and subtracts the base there.
#pragma once

#include <cfloat>

#include "flash/tile/config.cuh"

namespace te_attn::flash {

// Whether rounding this score, once scaled, would show in a probability. True of NaN.
TE_DEVICE bool is_large_score(const ScoreConstants& constants, float score) {
  return !(fabsf(score) * constants.log2_unit < 1024);
}

struct Statistics {
  float base, shift;
  float delta;  // what is subtracted from dout . v

  // A query that sees nothing, or is not real.
  TE_DEVICE static Statistics dead() { return {0, kInfinity, 0}; }

  // The base is the score nearest to lse + residual. So if one key has all the weight, the base is
  // exactly that key's score and its probability exactly 1, however large the score.
  TE_DEVICE static Statistics of(const ScoreConstants& constants, float lse, float residual,
                                 float delta) {
    const auto excess_over = [&](float score) {
      return fmaf(-score, constants.unit, lse) + residual;
    };
    const auto finite = [](float score) { return clamped(score, -FLT_MAX, FLT_MAX); };
    const float estimate = finite(lse * constants.inverse_unit);
    const float base = finite(fmaf(excess_over(estimate), constants.inverse_unit, estimate));
    return {base, excess_over(base) * kLog2E, delta};
  }

  // The plain form. The lowest bit of the shift tells whether there is a base left to subtract.
  TE_DEVICE Statistics plain(const ScoreConstants& constants) const {
    if (!is_large_score(constants, base)) {
      const float merged = fmaf(base, constants.log2_unit, shift);
      return {0, __uint_as_float(__float_as_uint(merged) & ~1u), delta};
    }
    return {base, __uint_as_float(__float_as_uint(smaller(shift, FLT_MAX)) | 1u), delta};
  }
  TE_DEVICE static bool has_base(float plain_shift) { return __float_as_uint(plain_shift) & 1; }

  // The folded form: eight bfloat16 values that the tensor cores add to the products. Three add up
  // to -base and three to -delta. The last two hold what is left of a large row's shift, in the
  // unit of its scores, and are 0 for any other.
  TE_DEVICE uint4 folded(const ScoreConstants& constants) const {
    const bool is_dead = shift == kInfinity;
    const bool has_rest = !is_dead && is_large_score(constants, base);
    const Parts bases(is_dead ? -FLT_MAX : -base), deltas(-delta);
    const Parts rests(has_rest ? shift * kLn2 * constants.inverse_unit : 0);
    const auto pair = [](uint32_t low, uint32_t high) { return low >> 16 | high; };
    return {pair(bases.bits[0], bases.bits[1]), pair(bases.bits[2], deltas.bits[0]),
            pair(deltas.bits[1], deltas.bits[2]), pair(rests.bits[0], rests.bits[1])};
  }

 private:
  // Three bfloat16 values whose sum is exactly a float32.
  struct Parts {
    uint32_t bits[3];

    TE_DEVICE explicit Parts(float value) {
      TE_UNROLL
      for (uint32_t& part : bits) {
        part = __float_as_uint(value) & 0xFFFF0000u;
        value -= __uint_as_float(part);
      }
    }
  };
};

// Each of the structs below serves differentiate_scores with a tile's statistics, by the `half`
// and `offset` of a fragment's element. Past a sequence's end, shared memory holds zeros.

// The plain form of a tile's queries, in shared memory.
template <typename Config>
struct alignas(16) PlainStatistics {
  static constexpr int kQueries = Config::kTransposed ? Config::kColumns : Config::kRows;
  // Without a bias few tiles need their bases, and those read them from global memory. So does
  // the widest one-pass tile, which has no room for them.
  static constexpr bool kHoldsBases =
      Config::may_have(kBias) && !(Config::kSumsDq && Config::kColumns > 64);

  float shifts[kQueries], deltas[kQueries];
  float bases[kHoldsBases ? kQueries : 4];

  TE_DEVICE bool has_large_scores() const {
    bool has_base = false;
    TE_UNROLL
    for (int first = 0; first < kQueries; first += 32) {
      has_base |= Statistics::has_base(shifts[(first + lane_index()) % kQueries]);
    }
    return __any_sync(kAllLanes, has_base);
  }

  // These serve when columns are queries.
  TE_DEVICE float shift(int, int offset) const { return read(shifts, offset); }
  TE_DEVICE float delta(int, int offset) const { return read(deltas, offset); }
  TE_DEVICE float base(const float* in_scratch, int, int offset) const {
    return read(kHoldsBases ? bases : in_scratch, offset);
  }
  TE_DEVICE void fetch_deltas() const {}

  TE_DEVICE static float read(const float* values, int offset) {
    const float2 pair = *reinterpret_cast<const float2*>(values + lane_column() + offset / 2 * 2);
    return offset % 2 ? pair.y : pair.x;
  }
};

// The folded form of a tile's queries, in shared memory. The products have had both subtracted.
template <typename Config>
struct alignas(128) FoldedStatistics {
  uint4 queries[Config::kColumns];

  TE_DEVICE bool has_large_scores() const {
    uint32_t rests = 0;
    TE_UNROLL
    for (int first = 0; first < Config::kColumns; first += 32) {
      rests |= queries[first + lane_index()].w;
    }
    return __any_sync(kAllLanes, rests != 0);
  }

  TE_DEVICE float shift(int, int) const { return 0; }
  TE_DEVICE float delta(int, int) const { return 0; }
  TE_DEVICE float base(const float*, int, int offset) const {
    const float2 rests = unpack_pair<__nv_bfloat16>(queries[lane_column() + offset].w);
    return rests.x + rests.y;
  }
  TE_DEVICE void fetch_deltas() const {}
};

template <typename Config>
using SharedStatistics =
    std::conditional_t<Config::kFoldsStatistics, FoldedStatistics<Config>, PlainStatistics<Config>>;

}  // namespace te_attn::flash
