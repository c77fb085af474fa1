// Reduces a padding mask to ranges and bits, on the device.
#include "flash/support/support.h"
#include "flash/tile/ptx.cuh"

namespace te_attn::flash {
namespace {

constexpr int kThreads = 512;

struct PaddedSide {
  const bool* padding;
  int rows;
  PaddingMap map;
};

// A block takes one batch entry's queries, or its keys.
__global__ void __launch_bounds__(kThreads)
    map_padding_kernel(PaddedSide queries, PaddedSide keys) {
  auto [padding, rows, map] = blockIdx.x % 2 ? keys : queries;
  const int batch = blockIdx.x / 2;
  __shared__ PaddingSummary summary;
  if (threadIdx.x == 0) summary = {{rows, 0}, 0};
  __syncthreads();
  wait_for_previous_kernel();
  if (!padding) return;
  padding += int64_t{rows} * batch;
  uint32_t* words = map.real_bits + int64_t{map.words} * batch;

  for (int row = threadIdx.x; row < 32 * map.words; row += kThreads) {
    const uint32_t real = __ballot_sync(kAllLanes, row < rows && !padding[row]);
    if (lane_index() != 0) continue;
    words[row / 32] = real;
    if (!real) continue;
    atomicMin(&summary.real.begin, row + __ffs(real) - 1);
    atomicMax(&summary.real.end, row + 32 - __clz(real));
  }
  __syncthreads();

  const int end = summary.real.end;
  for (int row = 32 * threadIdx.x; row < end; row += 32 * kThreads) {
    const uint32_t holes = ~words[row / 32] & low_bits(end - row);
    if (holes) atomicMax(&summary.solid_from, row + 32 - __clz(holes));
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    map.summaries[batch] = end == 0 ? PaddingSummary{} : summary;
  }
}

}  // namespace

void map_padding(const Call& call, Params& params) {
  const int batch = params.problem.batch;
  const auto side = [&](const bool* padding, int rows, PaddingMap& map) {
    if (padding) {
      map.words = round_up(rows, 128) / 32;  // whole tiles
      map.summaries = call.allocate<PaddingSummary>(batch);
      map.real_bits = call.allocate<uint32_t>(int64_t{batch} * map.words);
    }
    return PaddedSide{padding, rows, map};
  };
  const auto queries = side(params.inputs.q_rows.padding, params.problem.q.rows, params.q_padding);
  const auto keys = side(params.inputs.kv_rows.padding, params.problem.kv.rows, params.kv_padding);
  if (!queries.padding && !keys.padding) return;
  call.launch(reinterpret_cast<const void*>(map_padding_kernel), 2 * int64_t{batch}, kThreads, 0,
              queries, keys);
}

}  // namespace te_attn::flash
