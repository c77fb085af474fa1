// Reduces a padding mask to ranges and bits, on the device.
#include "flash/support/support.h"
#include "flash/tile/ptx.cuh"

namespace te_attn::flash {
namespace {

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads)
    map_padding_kernel(const bool* padding, int rows, PaddingMap map) {
  __shared__ PaddingSummary summary;
  if (threadIdx.x == 0) summary = {{rows, 0}, 0};
  __syncthreads();
  wait_for_previous_kernel();
  padding += int64_t{rows} * blockIdx.x;
  uint32_t* words = map.real_bits + int64_t{map.words} * blockIdx.x;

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
    map.summaries[blockIdx.x] = end == 0 ? PaddingSummary{} : summary;
  }
}

}  // namespace

PaddingMap map_padding(const Call& call, const bool* padding, int batch, int rows) {
  PaddingMap map;
  map.words = round_up(rows, 128) / 32;  // whole tiles
  map.summaries = call.allocate<PaddingSummary>(batch);
  map.real_bits = call.allocate<uint32_t>(int64_t{batch} * map.words);
  call.launch(reinterpret_cast<const void*>(map_padding_kernel), batch, kThreads, 0, padding, rows,
              map);
  return map;
}

}  // namespace te_attn::flash
