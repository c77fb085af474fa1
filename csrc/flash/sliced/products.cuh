// Attention's two kinds of product, for any element type and either kind of tensor core.
#pragma once

#include "flash/sliced/sliced_tile.cuh"

namespace te_attn::flash::sliced {

template <typename Config, int kWidth>
using Held = typename Config::Cores::template Held<Config, kWidth>;

template <typename Config, int kWidth>
using Streamed = SlicedTile<Config, Config::kColumns, kWidth>;

// Where the teams add up their shares of a tile of scores. Each adds in the same order, so all get
// the same bits. The block must pass a barrier between two uses.
template <typename Config, bool kIsNeeded = (Config::kSlices > 1)>
class Exchange {
 public:
  TE_DEVICE void add_up(Fragment<Config::kColumns>& scores) {
    auto& shares = shares_[Config::strip_row() / 16];
    TE_UNROLL
    for (int first = 0; first < Config::kColumns / 8; first += kQuads) {
      if (first > 0) __syncthreads();
      float4* own = reinterpret_cast<float4*>(scores.value) + first;
      TE_UNROLL
      for (int i = 0; i < kQuads; ++i) shares[Config::slice()][i][lane_index()] = own[i];
      __syncthreads();
      TE_UNROLL
      for (int i = 0; i < kQuads; ++i) {
        const auto add = [&](int slice) {
          const float4 share = shares[slice][i][lane_index()];
          own[i] = {own[i].x + share.x, own[i].y + share.y, own[i].z + share.z, own[i].w + share.w};
        };
        if constexpr (Config::kSlices == 2) {
          add(1 - Config::slice());
        } else {
          own[i] = shares[0][i][lane_index()];
          TE_UNROLL
          for (int slice = 1; slice < Config::kSlices; ++slice) add(slice);
        }
      }
    }
  }

 private:
  // The widest slices leave room for only 16 columns at a time.
  static constexpr int kQuads = (Config::kSliceQk > 256 ? 16 : Config::kColumns) / 8;

  float4 shares_[Config::kRows / 16][Config::kSlices][kQuads][32];
};

template <typename Config>
class Exchange<Config, false> {
 public:
  TE_DEVICE void add_up(Fragment<Config::kColumns>&) {}
};

// Each product takes some other work, which is done while the tensor cores run.
struct NoWork {
  TE_DEVICE void operator()() const {}
};

// The product of two split operands, less that of their low parts, which is too small to matter.
// Tensor cores truncate at every step, so the small terms go first, while the sum is small too.
template <typename Cores, int kWidth, typename MultiplyParts, typename Meanwhile>
TE_DEVICE Fragment<kWidth> multiply_split(MultiplyParts multiply_parts, Meanwhile meanwhile) {
  Fragment<kWidth> product;
  const auto small_terms = [&] {
    multiply_parts(product, kHigh, kLow, false);
    multiply_parts(product, kLow, kHigh, true);
  };
  Cores::run(product, small_terms, meanwhile);
  product.for_each([](float& value, int, int) { value *= kLowWeight; });
  Cores::run(product, [&] { multiply_parts(product, kHigh, kHigh, true); }, NoWork{});
  return product;
}

// The scale of the streamed row that is one of a fragment's columns.
template <typename Tile>
TE_DEVICE float column_scale(const Tile& tile, int offset) {
  const float2 pair = reinterpret_cast<const float2*>(tile.scales() + lane_column())[offset / 2];
  return offset % 2 ? pair.y : pair.x;
}

// This team's share of held * streamed^T.
template <typename Config, typename Rows, typename Tile, typename Meanwhile = NoWork>
TE_DEVICE Fragment<Config::kColumns> share_of_scores(const Rows& held, const Tile& streamed,
                                                     Meanwhile meanwhile = {}) {
  using Cores = typename Config::Cores;
  const auto multiply_parts = [&](auto& sums, int left, int right, bool adds) {
    held.times_transpose(sums, left, streamed.part(right), adds);
  };
  Fragment<Config::kColumns> scores;
  if constexpr (Config::kIsSplit) {
    scores = multiply_split<Cores, Config::kColumns>(multiply_parts, meanwhile);
    const float row_scales[2] = {held.scale(0), held.scale(1)};
    scores.for_each([&](float& score, int half, int offset) {
      score = __fmul_rn(score, row_scales[half] * column_scale(streamed, offset));
    });
  } else {
    Cores::run(scores, [&] { multiply_parts(scores, kHigh, kHigh, false); }, meanwhile);
  }
  return scores;
}

// sums += weights * streamed, for this team's slice.
template <typename Config, int kWidth, typename Tile, typename Meanwhile = NoWork>
TE_DEVICE void add_product(Fragment<kWidth>& sums, Operand<Config::kColumns> weights,
                           const Tile& streamed, Meanwhile meanwhile = {}) {
  using Cores = typename Config::Cores;
  const auto multiply = [&] {
    Cores::template multiply<typename Config::Part>(sums, weights, streamed.part(kHigh), 0, true);
  };
  Cores::settle(weights);
  Cores::run(sums, multiply, meanwhile);
  Cores::settle(weights);
}

// The same in float32. The streamed rows' scales move into the weights, which then get scales of
// their own. The running sums never pass through the tensor cores, whose truncation would add up.
template <typename Config, int kWidth, typename Tile, typename Meanwhile = NoWork>
TE_DEVICE void add_product(Fragment<kWidth>& sums, Fragment<Config::kColumns> weights,
                           const Tile& streamed, Meanwhile meanwhile = {}) {
  using Cores = typename Config::Cores;
  constexpr bool kIsTight = kWidth > 128 || (kWidth == 128 && Config::kPass == Pass::kDkDv);
  constexpr int kPiece = smaller(kIsTight ? kSlabColumns : kWidth, Cores::kPieceColumns);
  weights.for_each(
      [&](float& weight, int, int offset) { weight *= column_scale(streamed, offset); });
  SplitOperand<Config::kColumns> split(weights);
  Cores::settle(split.parts[kHigh]), Cores::settle(split.parts[kLow]);
  TE_UNROLL
  for (int first = 0; first < kWidth; first += kPiece) {
    const auto multiply_parts = [&](auto& piece, int left, int right, bool adds) {
      Cores::template multiply<__half>(piece, split.parts[left], streamed.part(right), first, adds);
    };
    auto piece = multiply_split<Cores, kPiece>(multiply_parts, [&] {
      if (first == 0) meanwhile();
    });
    piece.for_each([&](float value, int half, int offset) {
      float& sum = sums.at(half, first + offset);
      sum = fmaf(value, split.scales[half], sum);
    });
  }
}

// An element of `sums` may come from faint values alone, which the split has cut short. So the tile
// is loaded again with only those, under scales of their own, and then again without them. Rows
// that have none add exactly 0 here.
template <typename Config, int kWidth, typename Weights, typename Tile, typename StartCopying>
TE_DEVICE void add_faint_values(Fragment<kWidth>& sums, Weights& weights, Tile& streamed,
                                StartCopying start_copying) {
  if constexpr (Config::kIsSplit) {
    // The weights wait in local memory, or this rare path would make the usual one spill.
    volatile float parked[Weights::kSize];
    TE_UNROLL
    for (int i = 0; i < Weights::kSize; ++i) parked[i] = weights.value[i];
    __syncthreads();
    start_copying();
    await_tile<Config, false, Values::kFaint>(streamed);
    add_product<Config>(sums, weights, streamed);
    __syncthreads();
    start_copying();
    await_tile<Config, false, Values::kOrdinary>(streamed);
    TE_UNROLL
    for (int i = 0; i < Weights::kSize; ++i) weights.value[i] = parked[i];
  }
}

}  // namespace te_attn::flash::sliced
