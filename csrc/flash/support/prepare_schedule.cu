// Lists the tiles of a ragged batch, and zeroes the rows that belong to none.
#include <cub/block/block_scan.cuh>

#include "flash/support/support.h"
#include "flash/tile/finished_row.cuh"
#include "flash/tile/ptx.cuh"

namespace te_attn::flash {
namespace {

constexpr int kThreads = 256, kRowsPerBlock = 32;

TE_DEVICE Side rows_of(const Params& params, int batch) {
  return side_of(params, batch, params.schedule.transposed);
}

TE_DEVICE void list_tiles(const Params& params) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage scan;
  const Schedule& schedule = params.schedule;
  // Only sequences that overlap, which is bad data, can have more tiles than this.
  const int capacity = schedule.max_works / schedule.heads;
  int listed = 0;
  for (int base = 0; base < params.problem.batch && listed < capacity; base += kThreads) {
    const int batch = base + threadIdx.x;
    int count = 0, columns = 0;
    if (batch < params.problem.batch) {
      count = ceil_div(rows_of(params, batch).real.end * schedule.packed_heads, schedule.tile_rows);
      columns = side_of(params, batch, !schedule.transposed).real.end;
    }
    int first, total;
    Scan(scan).ExclusiveSum(count, first, total);
    first += listed;
    count = smaller(count, capacity - first);
    const ListedTile tile{batch, first, count,
                          schedule.section_heads_for(schedule.heads, count, columns)};
    for (int i = 0; i < count; ++i) schedule.list[first + i] = tile;
    listed += total;
    __syncthreads();
  }
  if (threadIdx.x == 0) *schedule.listed = smaller(listed, capacity);
}

// The last sequence of a packed buffer that starts at or before `row`, or else the first.
TE_DEVICE int sequence_at(const Rows& rows, int batch, int row) {
  const int* starts = rows.starts ? rows.starts : rows.cu_seqlens;
  int low = 0;
  for (int high = batch; high - low > 1;) {
    const int middle = (low + high) / 2;
    (starts[middle] <= row ? low : high) = middle;
  }
  return low;
}

TE_DEVICE void clear_row(const Tensor& matrix, int bytes, int entry, int row) {
  const int chunks = matrix.size[3] * bytes / sizeof(uint4);
  for (int i = threadIdx.x % 32; matrix && i < matrix.size[2] * chunks; i += 32) {
    const int64_t start =
        entry * matrix.stride[0] + row * matrix.stride[1] + i / chunks * matrix.stride[2];
    reinterpret_cast<uint4*>(static_cast<char*>(matrix.data) + start * bytes)[i % chunks] = {};
  }
}

TE_DEVICE void clear_leftovers(const Params& params, const Leftovers& leftovers, int block) {
  const bool transposed = params.schedule.transposed;
  const Extent& extent = transposed ? params.problem.kv : params.problem.q;
  const Rows& rows = transposed ? params.inputs.kv_rows : params.inputs.q_rows;
  const int blocks_per_entry = ceil_div(extent.rows, kRowsPerBlock);
  const int entry = block / blocks_per_entry, first = block % blocks_per_entry * kRowsPerBlock;

  const int row = first + lane_index(), warp = threadIdx.x / 32;
  const Side side =
      rows_of(params, extent.packed ? sequence_at(rows, params.problem.batch, row) : entry);
  const bool is_left = row < extent.rows && !Range{0, side.real.end}.contains(row - side.start);
  const uint32_t left = __ballot_sync(kAllLanes, is_left);

  for (int head = warp; is_left && leftovers.statistics && head < params.problem.heads;
       head += kThreads / 32) {
    clear_statistics(params, side, row - side.start, head);
  }
  for (int i = warp; i < kRowsPerBlock; i += kThreads / 32) {
    if (!(left >> i & 1)) continue;
    for (const Tensor& matrix : leftovers.matrices) {
      clear_row(matrix, element_bytes(params.problem.dtype), entry, first + i);
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    prepare_schedule_kernel(const __grid_constant__ Params params,
                            const __grid_constant__ Leftovers leftovers) {
  wait_for_previous_kernel();
  if (blockIdx.x > 0) return clear_leftovers(params, leftovers, blockIdx.x - 1);
  if (threadIdx.x == 0 && params.schedule.next_work) *params.schedule.next_work = 0;
  list_tiles(params);
}

__global__ void clear_counters_kernel(int* counters) {
  wait_for_previous_kernel();
  counters[threadIdx.x] = 0;
}

}  // namespace

int* take_counter(const Call& call) {
  Counters& counters = call.counters;
  if (counters.left == 0) {
    counters = {call.allocate<int>(Counters::kCount), Counters::kCount};
    call.launch(reinterpret_cast<const void*>(clear_counters_kernel), 1, Counters::kCount, 0,
                counters.values);
  }
  return counters.values + --counters.left;
}

void prepare_schedule(const Call& call, const Params& params, const Leftovers& leftovers) {
  const Schedule& schedule = params.schedule;
  if (!schedule.list) return;
  int64_t blocks = 1;
  if (leftovers.matrices[0]) {
    const Extent& extent = schedule.transposed ? params.problem.kv : params.problem.q;
    const int64_t entries = extent.packed ? 1 : params.problem.batch;
    blocks += entries * ceil_div(extent.rows, kRowsPerBlock);
  }
  call.launch(reinterpret_cast<const void*>(prepare_schedule_kernel), blocks, kThreads, 0, params,
              leftovers);
}

}  // namespace te_attn::flash
