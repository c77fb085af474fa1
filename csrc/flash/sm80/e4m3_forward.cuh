// The forward over an e4m3 cache, on mma.sync. Keys and values stay in 8 bits, two to a column of
// their tiles, until they are in registers. Both products run in float16, which they widen to in
// one instruction.
#pragma once

#include "flash/sm80/config.cuh"
#include "flash/sm80/copy.cuh"
#include "flash/sm80/mma.cuh"
#include "flash/tile/e4m3.cuh"
#include "flash/tile/softmax.cuh"
#include "flash/tile/walk.cuh"

namespace te_attn::flash::sm80 {

template <typename HeadSizes, Pass kPass, int kWarps, int kColumns, int kBlocksPerSm>
struct E4m3Config : Config<HeadSizes, General, kPass, kWarps, 1, kColumns, kBlocksPerSm> {
  static constexpr Encoding kEncoding = Encoding::kE4m3Cache;
  static constexpr bool kWidensKeys = true, kWidensValues = true;
  using Probability = __half;
};

// A warp's queries as float16, each row scaled by a power of two so that any bfloat16 fits. A lane
// holds four adjacent channels of every 16, as it does of the keys.
template <typename Config>
class ScaledQueries {
  using Element = typename Config::Element;

 public:
  static constexpr int kSteps = Config::kHeadQk / 16;

  // Returns in `descales` what undoes each row's scale.
  TE_DEVICE void load(const Params& params, const Work& work, const LaneRows& rows,
                      float (&descales)[2]) {
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const bool is_real = work.rows.is_real<true>(rows.index[half]);
      const auto* row =
          work.rows.row_of<Element>(params.inputs.q, rows.index[half], rows.head[half]);
      uint2 words[kSteps];
      float largest = 0;
      TE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int channel = 16 * step + 2 * lane_column();
        const bool exists = is_real && channel < params.problem.head_qk;
        words[step] = exists ? *reinterpret_cast<const uint2*>(row + channel) : uint2{};
        largest = fmaxf(largest, fmaxf(size_of(words[step].x), size_of(words[step].y)));
      }
      constexpr uint32_t kBias = 127, kTopExponent = 14;
      const uint32_t exponent = larger(__float_as_uint(quad_max(largest)) >> 23, kTopExponent + 1);
      const float scale = __uint_as_float((2 * kBias + kTopExponent - exponent) << 23);
      descales[half] = __uint_as_float((exponent - kTopExponent) << 23);
      TE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        words_[step][threadIdx.x][half] = scaled(words[step].x, scale);
        words_[step][threadIdx.x][half + 2] = scaled(words[step].y, scale);
      }
    }
  }

  TE_DEVICE void read(uint32_t (&operand)[4], int step) const {
    const uint4 words = *reinterpret_cast<const uint4*>(words_[step][threadIdx.x]);
    operand[0] = words.x, operand[1] = words.y, operand[2] = words.z, operand[3] = words.w;
  }

 private:
  TE_DEVICE static float size_of(uint32_t word) {
    const float2 pair = unpack_pair<Element>(word);
    return fmaxf(fabsf(pair.x), fabsf(pair.y));
  }
  TE_DEVICE static uint32_t scaled(uint32_t word, float scale) {
    const float2 pair = unpack_pair<Element>(word);
    return pack_pair<__half>(pair.x * scale, pair.y * scale);
  }

  alignas(16) uint32_t words_[kSteps][Config::kThreads][4];
};

template <typename Config>
struct E4m3Storage {
  template <int kHead>
  using Pairs = SharedTile<Config::kColumns, kHead <= 128 ? kHead / 2 : round_up(kHead / 2, 64)>;

  Pairs<Config::kHeadQk> k;
  Pairs<Config::kHeadV> v;
  ScaledQueries<Config> q;
};

template <typename Queries, typename Keys>
TE_DEVICE Fragment<Keys::kRows> multiply_by_e4m3_keys(const Queries& queries, const Keys& keys) {
  Fragment<Keys::kRows> products = {};
  TE_UNROLL
  for (int step = 0; step < Queries::kSteps; step += 2) {
    uint32_t left[2][4];
    queries.read(left[0], step), queries.read(left[1], step + 1);
    TE_UNROLL
    for (int key = 0; key < Keys::kRows; key += 16) {
      uint32_t words[4];
      load_matrices<false>(words, keys.template block_address<false>(key, 8 * step));
      TE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t right[] = {widen_pair<__half>(words[i], false),
                                  widen_pair<__half>(words[i], true)};
        mma_16x8x16<__half>(products.value + key / 2 + i / 2 * 4, left[i % 2], right);
      }
    }
  }
  return products;
}

// Of every 16 channels, `sums` holds the even ones and then the odd ones.
template <int kHead, typename Values>
TE_DEVICE void add_times_e4m3_values(Fragment<kHead>& sums, const Operand<Values::kRows>& probs,
                                     const Values& values) {
  TE_UNROLL
  for (int step = 0; step < Values::kRows / 16; ++step) {
    TE_UNROLL
    for (int channel = 0; channel < kHead; channel += 32) {
      uint32_t words[4];  // two channels of one key, then of the next
      load_matrices<true>(words, values.template block_address<true>(16 * step, channel / 2));
      TE_UNROLL
      for (uint32_t& word : words) word = __byte_perm(word, 0, 0x3120);
      TE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int first = i / 2 * 2;
        const uint32_t right[] = {widen_pair<__half>(words[first], i % 2),
                                  widen_pair<__half>(words[first + 1], i % 2)};
        mma_16x8x16<__half>(sums.value + channel / 2 + 4 * i, probs.step[step], right);
      }
    }
  }
}

template <int kHead>
TE_DEVICE Fragment<kHead> in_channel_order(const Fragment<kHead>& sums) {
  Fragment<kHead> ordered;
  ordered.for_each([&](float& value, int half, int offset) {
    const int source = offset / 16 * 16 + offset % 2 * 8;
    const int lane = offset / 8 % 2 * 2 + threadIdx.x % 4 / 2;
    const float first = __shfl_sync(kAllLanes, sums.at(half, source), lane, 4);
    const float second = __shfl_sync(kAllLanes, sums.at(half, source + 1), lane, 4);
    value = threadIdx.x % 2 ? second : first;
  });
  return ordered;
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    e4m3_forward_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_storage<E4m3Storage<Config>>();
  const Work work = work_of_block<Config>(params);
  if (!work.exists()) return;
  const auto start_copy = [&](auto& tile, const Tensor& cache, int column) {
    if (params.inputs.page_table) return copy_from_pages<Config>(tile, cache, params, work, column);
    copy_operand<Config>(tile, cache, work.columns, work.kv_head, column);
  };

  TileWalk<Config> walk(params, work, work.head);
  if (!walk.done()) start_copy(shared.k, params.inputs.k, walk.column());
  const LaneRows rows =
      lane_rows<Config>(params, work, Config::strip_row(0) + lane_row(), work.head);
  float descales[2];
  shared.q.load(params, work, rows, descales);
  for (float& descale : descales) descale *= work.product_descale;

  Fragment<Config::kHeadV> sums = {};
  OnlineSoftmax<Config> softmax;
  while (!walk.done()) {
    const ScoreTile tile{params, work, rows, walk.column(), walk.needs_mask()};
    walk.advance();

    await_copies();
    start_copy(shared.v, params.inputs.v, tile.column);
    Fragment<Config::kColumns> scores = multiply_by_e4m3_keys(shared.q, shared.k);
    scores.for_each([&](float& score, int half, int) { score *= descales[half]; });
    KeepSigns<Config, Config::kColumns> kept;
    kept.draw(tile);
    Operand<Config::kColumns> probs;
    softmax.update(tile, GlobalBias<Config>{}, kept, scores, probs, [] {});
    softmax.rescale(sums);

    await_copies();
    if (!walk.done()) start_copy(shared.k, params.inputs.k, walk.column());
    add_times_e4m3_values(sums, probs, shared.v);
  }

  Fragment<Config::kHeadV> out = in_channel_order(sums);
  out.for_each([&](float& value, int, int) { value *= work.value_descale; });
  softmax.store(params, work, rows, out);
}

}  // namespace te_attn::flash::sm80
