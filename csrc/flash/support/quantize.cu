// Rounds q and k to int8, for `fp8=True`.
//
// A head's keys are taken relative to a centre, since a few channels often hold large offsets. The
// forward adds each query's product with that centre back, so scores keep their meaning. A query
// has a scale of its own. In each tile of keys, every eighth shares one.
#include <cfloat>

#include "flash/support/eight_bits.h"
#include "flash/tile/fragment.cuh"
#include "flash/tile/key_descales.cuh"

namespace te_attn::flash {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kChunk = 8;
constexpr int kMostTileRows = 128, kWidestHead = 256, kSampledKeys = 64;
constexpr float kLargestLevel = 127;

struct alignas(16) Chunk {
  float value[kChunk];
};

template <typename Element>
TE_DEVICE Chunk unpack(const uint4& words) {
  const float2 a = unpack_pair<Element>(words.x), b = unpack_pair<Element>(words.y);
  const float2 c = unpack_pair<Element>(words.z), d = unpack_pair<Element>(words.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

template <typename Element>
TE_DEVICE uint4 pack(const Chunk& chunk) {
  const float* x = chunk.value;
  return {pack_pair<Element>(x[0], x[1]), pack_pair<Element>(x[2], x[3]),
          pack_pair<Element>(x[4], x[5]), pack_pair<Element>(x[6], x[7])};
}

// One side of the problem, and where its rounded values go.
struct Job {
  Extent extent;
  Rows rows;
  Tensor source, target;
  Tensor scales;         // absent if the target takes the 16-bit values that the levels stand for
  int group;             // heads for each centre
  int tile_rows, tiles;  // the latter for each head

  TE_DEVICE Side side(int batch) const {
    return {span_of(extent, rows, batch), extent.packed ? 0 : batch};
  }
  template <typename Element>
  TE_DEVICE uint4 load(const Side& side, int row, int head, int column) const {
    const bool exists = row < side.real.end && column < source.size[3];
    return exists ? *reinterpret_cast<uint4*>(side.row_of<Element>(source, row, head) + column)
                  : uint4{};
  }
};

// Any vector would do as a centre, so it is the mean of some evenly spaced keys.
template <typename Element>
__global__ void __launch_bounds__(kThreads)
    find_centres_kernel(const __grid_constant__ Job keys, const __grid_constant__ Tensor centres) {
  __shared__ float totals[kWarps][kWidestHead];
  wait_for_previous_kernel();
  const int batch = blockIdx.x / centres.size[1], head = blockIdx.x % centres.size[1];
  const Side side = keys.side(batch);
  const int count = smaller(side.real.end, kSampledKeys), warp = threadIdx.x / 32;
  const int spacing = side.real.end / larger(count, 1), column = kChunk * lane_index();
  uint4 samples[kSampledKeys / kWarps];
  TE_UNROLL
  for (int sample = 0; sample < kSampledKeys; sample += kWarps) {
    const int row = sample + warp < count ? (sample + warp) * spacing : side.real.end;
    samples[sample / kWarps] = keys.load<Element>(side, row, head, column);
  }
  Chunk total = {};
  TE_UNROLL
  for (const uint4& sample : samples) {
    const Chunk key = unpack<Element>(sample);
    TE_UNROLL
    for (int i = 0; i < kChunk; ++i) total.value[i] += key.value[i];
  }
  for (int i = 0; i < kChunk; ++i) totals[warp][column + i] = total.value[i];
  __syncthreads();
  float sum = 0;
  for (const auto& part : totals) sum += part[threadIdx.x];
  const float mean = sum / count;
  *centres.at<float>(batch, head, threadIdx.x) = isfinite(mean) ? mean : 0;
}

// The sequence that holds a tile, and the tile's first row in it.
TE_DEVICE int2 locate_tile(const Job& job, int batches, int tile) {
  if (!job.extent.packed) {
    const int per_entry = job.tiles / batches;
    return {tile / per_entry, tile % per_entry * job.tile_rows};
  }
  const auto first = [&](int batch) {
    return first_tile(job.extent, job.side(batch), batch, job.tile_rows);
  };
  int batch = 0;
  for (int past = batches; past - batch > 1;) {
    const int middle = (batch + past) / 2;
    (first(middle) <= tile ? batch : past) = middle;
  }
  return {batch, larger(tile - first(batch), 0) * job.tile_rows};
}

// Of floats' sizes as bits, among which NaN is the largest.
TE_DEVICE uint32_t largest_size(const Chunk& chunk, const Chunk& centre) {
  uint32_t largest = 0;
  TE_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    largest = larger(largest, __float_as_uint(chunk.value[i] - centre.value[i]) & 0x7FFFFFFFu);
  }
  return largest;
}

template <int kLanes, typename T, typename Combine>
TE_DEVICE T across_row(T value, Combine combine) {
  TE_UNROLL
  for (int bit = 1; bit < kLanes; bit *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

template <int kLanes>
TE_DEVICE float dot_across_row(const Chunk& left, const Chunk& right) {
  float sum = 0;
  TE_UNROLL
  for (int i = 0; i < kChunk; ++i) sum = fmaf(left.value[i], right.value[i], sum);
  return across_row<kLanes>(sum, [](float a, float b) { return a + b; });
}

// Adding this rounds to an integer, and leaves that in the lowest byte.
constexpr float kRounder = 0x1.8p23f;

TE_DEVICE uint32_t lowest_bytes(const float* four) {
  const auto pair = [&](int i) {
    return __byte_perm(__float_as_uint(four[i]), __float_as_uint(four[i + 1]), 0x40);
  };
  return __byte_perm(pair(0), pair(2), 0x5410);
}

// kLanes lanes hold a row, and a warp every eighth row of the tile.
template <typename Element, int kLanes, bool kAreKeys>
TE_DEVICE void round_tile(const Job& job, const Tensor& centres, int index) {
  constexpr int kRowsAtOnce = kThreads / kLanes, kRounds = kMostTileRows / kRowsAtOnce;
  const int heads = job.source.size[2], head = index % heads;
  const auto [batch, tile_row] = locate_tile(job, centres.size[0], index / heads);
  Side side = job.side(batch);
  if (tile_row >= side.real.end) return;
  side.real.end = smaller(side.real.end, tile_row + job.tile_rows);
  const int first_row = tile_row + threadIdx.x / 32 + lane_index() / kLanes * kWarps;
  const int column = threadIdx.x % kLanes * kChunk;

  uint4 words[kRounds];
  TE_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    words[round] = job.load<Element>(side, first_row + round * kRowsAtOnce, head, column);
  }
  const Chunk centre =
      *reinterpret_cast<Chunk*>(centres.at<float>(batch, head / job.group, column));
  const Chunk origin = kAreKeys ? centre : Chunk{};
  uint32_t largest = 0;
  if constexpr (kAreKeys) {
    TE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (first_row + round * kRowsAtOnce >= side.real.end) break;
      largest = larger(largest, largest_size(unpack<Element>(words[round]), origin));
    }
    largest = __reduce_max_sync(kAllLanes, largest);
  }

  TE_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const Chunk given = unpack<Element>(words[round]);
    if constexpr (!kAreKeys) {
      largest = across_row<kLanes>(largest_size(given, origin),
                                   [](uint32_t a, uint32_t b) { return larger(a, b); });
    }
    const float scale = __uint_as_float(largest) * (1 / kLargestLevel);
    const float inverse = scale < FLT_MIN ? 0 : __fdividef(1, scale);
    Chunk levels, used;
    TE_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      levels.value[i] = fmaf(given.value[i] - origin.value[i], inverse, kRounder);
      used.value[i] = fmaf(levels.value[i] - kRounder, scale, origin.value[i]);
    }
    const int row = first_row + round * kRowsAtOnce;
    const bool is_real = row < side.real.end;
    Element* target = side.row_of<Element>(job.target, row, head);
    if (!job.scales) {
      if (is_real && column < job.target.size[3]) {
        *reinterpret_cast<uint4*>(target + column) = pack<Element>(used);
      }
      continue;
    }
    if (is_real && column / 2 < job.target.size[3]) {
      *reinterpret_cast<uint2*>(target + column / 2) = {lowest_bytes(levels.value),
                                                        lowest_bytes(levels.value + 4)};
    }
    if constexpr (kAreKeys) {
      if (round == 0 && lane_index() == 0) {
        key_descales_of(job.scales, job.extent, side, batch, head, tile_row, job.tile_rows)
            ->of_key[threadIdx.x / 32] = scale;
      }
    } else {
      // This can be large, so it is taken of the very query that the backward will see.
      const float shift = dot_across_row<kLanes>(unpack<Element>(pack<Element>(used)), centre);
      if (is_real && column == 0) {
        *job.scales.at<float2>(side.entry, head, side.start + row) = {scale, shift};
      }
    }
  }
}

template <typename Element, int kLanes>
__global__ void __launch_bounds__(kThreads, kLanes <= 16 ? 3 : 2)
    quantize_kernel(const __grid_constant__ Job queries, const __grid_constant__ Job keys,
                    const __grid_constant__ Tensor centres) {
  wait_for_previous_kernel();
  const int key_blocks = keys.tiles * keys.source.size[2];
  if (blockIdx.x < key_blocks) {
    round_tile<Element, kLanes, true>(keys, centres, blockIdx.x);
  } else {
    round_tile<Element, kLanes, false>(queries, centres, blockIdx.x - key_blocks);
  }
}

Job job_for(const Call& call, const Problem& problem, const Inputs& inputs, bool are_keys,
            int tile_rows, bool gives_levels) {
  Job job{are_keys ? problem.kv : problem.q, are_keys ? inputs.kv_rows : inputs.q_rows,
          are_keys ? inputs.k : inputs.q};
  const int* size = job.source.size;
  const int tiles = ceil_div(job.extent.rows, tile_rows);
  job.group = size[2] / problem.kv_heads, job.tile_rows = tile_rows;
  job.tiles = job.extent.packed ? tiles + problem.batch : tiles * problem.batch;
  job.target = job.source;
  if (gives_levels) {
    job.target.size[3] = round_up(size[3] / 2, kChunk);
    job.scales = {
        nullptr,
        {},
        {size[0], size[2], are_keys ? tiles + job.extent.packed * problem.batch : size[1], 1}};
    const size_t bytes = are_keys ? sizeof(KeyDescales) : sizeof(float2);
    job.scales.data = call.allocate<uint8_t>(make_contiguous(job.scales) * bytes);
  }
  job.target.data = call.allocate<uint16_t>(make_contiguous(job.target));
  return job;
}

template <typename Element>
void launch(const Call& call, const Problem& problem, const Job& queries, const Job& keys) {
  Tensor centres{nullptr, {}, {problem.batch, problem.kv_heads, kWidestHead, 1}};
  centres.data = call.allocate<float>(make_contiguous(centres));
  call.launch(reinterpret_cast<const void*>(find_centres_kernel<Element>),
              int64_t{problem.batch} * problem.kv_heads, kThreads, 0, keys, centres);
  const auto kernel =
      problem.head_qk <= 16 * kChunk ? quantize_kernel<Element, 16> : quantize_kernel<Element, 32>;
  call.launch(reinterpret_cast<const void*>(kernel),
              int64_t{queries.tiles} * problem.heads + int64_t{keys.tiles} * problem.kv_heads,
              kThreads, 0, queries, keys, centres);
}

}  // namespace

void quantize(const Call& call, const Problem& problem, Inputs& inputs, int tile_keys,
              bool gives_levels) {
  const Job queries = job_for(call, problem, inputs, false, kMostTileRows, gives_levels);
  const Job keys = job_for(call, problem, inputs, true, tile_keys, gives_levels);
  const bool is_half = problem.dtype == DType::kFloat16;
  (is_half ? launch<__half> : launch<__nv_bfloat16>)(call, problem, queries, keys);
  inputs.q = queries.target, inputs.q_descale = queries.scales;
  inputs.k = keys.target, inputs.k_descale = keys.scales;
}

}  // namespace te_attn::flash
