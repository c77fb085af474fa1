// The precise backward's correction of dq.
//
// A row of score gradients has a known sum, nearly always 0. Rounding leaves a remainder, which dq
// gets multiplied by whatever the keys have in common, and in trained models that is far more than
// their spread. So the remainder times a typical key is taken off again. The key nearest to the
// query serves best, as rotary positions turn the common part.
#pragma once

#include "flash/tile/score_tile.cuh"

namespace te_attn::flash {

// Of those that causality, the window and the lengths allow; -1 if there is none.
TE_DEVICE int nearest_key(const Band& band, int diagonal, int query) {
  const Range seen = band.seen_by(query);
  return seen.empty() ? -1 : clamped(query + diagonal, seen.begin, seen.end - 1);
}

TE_DEVICE float* dq_remainder_of(const Params& params, const Side& queries, int batch, int head,
                                 int row) {
  const ScratchRows& rows = params.dq_sums.rows;
  return params.dq_remainders + head * rows.count +
         rows.first_of(params.problem.q, batch, queries.start) + row;
}

// The keys that stand for a lane's two rows, from `column` on. A key of -1 gives zeros.
template <typename Element, int kWidth>
class Centres {
 public:
  TE_DEVICE void load(const Params& params, const Side& keys, int kv_head, const int (&key)[2],
                      int column) {
    const int first = column + 4 * lane_column();
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto* row = reinterpret_cast<const uint4*>(
          keys.row_of<Element>(params.inputs.k, key[half], kv_head) + first);
      const int width = key[half] < 0 ? 0 : params.problem.head_qk - first;
      TE_UNROLL
      for (int i = 0; i < kChunks; ++i) chunks_[half][i] = 32 * i < width ? row[4 * i] : uint4{};
    }
  }

  TE_DEVICE void subtract_from(Fragment<kWidth>& dq, const float (&remainders)[2]) const {
    TE_UNROLL
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int half = i % 2;
      const uint4& chunk = chunks_[half][i / 2];
      uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
      quad_transpose(words);
      TE_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int offset = i / 2 * 32 + 8 * word;
        if (offset >= kWidth) break;
        const float2 pair = unpack_pair<Element>(words[word]);
        dq.at(half, offset) -= remainders[half] * pair.x;
        dq.at(half, offset + 1) -= remainders[half] * pair.y;
      }
    }
  }

 private:
  static constexpr int kChunks = ceil_div(kWidth, 32);

  uint4 chunks_[2][kChunks];
};

// The remainders of a lane's two rows, when rows are queries.
class Remainders {
 public:
  // From the exact sums of the rows' score gradients.
  TE_DEVICE void start(const float (&exact_sums)[2]) {
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      shares_[half] = -exact_sums[half] / 4;
      nearest_[half] = kNone;
    }
  }

  TE_DEVICE void add(int half, float value) { shares_[half] += value; }

  // Takes a tile's gradients as the product with K will round them.
  template <typename Config, int kColumns>
  TE_DEVICE void add(const ScoreTile& tile, Fragment<kColumns>& grads) {
    using Element = typename Config::Element;
    if constexpr (!Config::kHasOnes) add_row_sums<Element>(to_operand<Element>(grads), shares_);
    if constexpr (kHidesKeys<Config>) look_for_nearest(tile, grads);
  }

  // A hidden key may hold anything. Where more than a range can hide one, only a key with a
  // gradient is known to be seen, and so the centres are known only after the last tile.
  template <typename Config>
  static constexpr bool kHidesKeys = Config::kServed & ~(kSoftcap | kAlibi | kDropout);

  template <typename Config, int kWidth>
  TE_DEVICE auto load_centres(const Params& params, const Work& work, int row_in_tile,
                              int column = 0) const {
    int keys[2];
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int query = work.row + row_in_tile + 8 * half;
      keys[half] = nearest_key(work.band, work.diagonal, query);
      if constexpr (kHidesKeys<Config>) {
        unsigned rank = smaller(nearest_[half], __shfl_xor_sync(kAllLanes, nearest_[half], 1));
        rank = smaller(rank, __shfl_xor_sync(kAllLanes, rank, 2));
        const int key = query + work.diagonal + offset_of_rank(rank);
        // In a row of NaN, even keys past the end have a gradient.
        keys[half] = rank != kNone && work.band.seen_by(query).contains(key) ? key : -1;
      }
    }
    Centres<typename Config::Element, kWidth> centres;
    centres.load(params, work.columns, work.kv_head, keys, column);
    return centres;
  }

  template <typename Element, int kWidth>
  TE_DEVICE void correct(const Centres<Element, kWidth>& centres, Fragment<kWidth>& dq) const {
    centres.subtract_from(dq, {quad_sum(shares_[0]), quad_sum(shares_[1])});
  }

  template <typename Config, int kWidth>
  TE_DEVICE void correct(const Params& params, const Work& work, int row_in_tile,
                         Fragment<kWidth>& dq, int column = 0) const {
    correct(load_centres<Config, kWidth>(params, work, row_in_tile, column), dq);
  }

 private:
  // Offsets from the diagonal rank as 0, -1, 1, -2, 2 and so on.
  static constexpr unsigned kNone = ~0u;
  TE_DEVICE static unsigned rank_of(int offset) { return 2u * offset ^ offset >> 31; }
  TE_DEVICE static int offset_of_rank(unsigned rank) { return rank >> 1 ^ -(rank & 1); }

  template <int kColumns>
  TE_DEVICE void look_for_nearest(const ScoreTile& tile, Fragment<kColumns>& grads) {
    int first[2];
    bool may_be_nearer = false;
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      first[half] = tile.column + lane_column() - tile.rows.index[half] - tile.work.diagonal;
      may_be_nearer |= rank_of(clamped(0, first[half], first[half] + kColumns)) < nearest_[half];
    }
    if (!may_be_nearer) return;
    grads.for_each([&](float grad, int half, int offset) {
      if (grad != 0) nearest_[half] = smaller(nearest_[half], rank_of(first[half] + offset));
    });
  }

  float shares_[2];  // a quad's add up to the remainder
  unsigned nearest_[2];
};

}  // namespace te_attn::flash
