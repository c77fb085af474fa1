// Decoding on mma.sync, for up to 16 rows. Memory sets its pace, so a block keeps several tiles in
// flight, and its warps divide each tile's keys. They join their parts in shared memory, and so do
// the blocks of a cluster, which spares a brief call the launch of merge_splits.
#pragma once

#include "flash/sm80/config.cuh"
#include "flash/sm80/copy.cuh"
#include "flash/sm80/mma.cuh"
#include "flash/tile/part.cuh"
#include "flash/tile/softmax.cuh"
#include "flash/tile/walk.cuh"

namespace te_attn::flash::sm80 {

template <typename HeadSizes, typename Features, int kWarpCount, int kKeysOfWarp, int kStageCount>
struct DecodeConfig : TileConfig<HeadSizes, Features, Pass::kDecode, 16, kWarpCount * kKeysOfWarp> {
  static constexpr int kWarps = kWarpCount, kStrips = 1, kThreads = 32 * kWarps;
  static constexpr int kWarpColumns = kKeysOfWarp, kStages = kStageCount;
  static constexpr bool kJoinsParts = true;

  TE_DEVICE static int strip_row(int) { return 0; }
};

// One warp's share of a tile.
template <typename Config>
struct WarpTile : Config {
  static constexpr int kColumns = Config::kWarpColumns;
};

template <typename Config>
union DecodeStorage {
  static constexpr int kRows = Config::kRows, kQuads = Config::kHeadV / 4;

  struct Operands {
    SharedTile<kRows, Config::kHeadQk> q;
    SharedTile<Config::kColumns, Config::kHeadQk> k[Config::kStages];
    SharedTile<Config::kColumns, Config::kHeadV> v[Config::kStages];
  } operands;

  struct Results {
    struct Row {
      float4 out[kQuads];
      float max, sum;
    } of_warp[Config::kWarps][kRows];
    Part of_block[kRows * kQuads];
  } results;
};

// Waits for all the block's copies but the kRunning latest groups, and for every warp's reads.
template <int kRunning>
TE_DEVICE void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kRunning) : "memory");
  __syncthreads();
}

// The blocks that share a row's keys and can read each other's shared memory. Only Hopper has more
// than one.
struct Cluster {
#if __CUDA_ARCH__ == 900
  TE_DEVICE static void sync() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
  template <typename T>
  TE_DEVICE static const T* in_block(int rank, const T* own) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
    return own;
  }
#else
  TE_DEVICE static void sync() {}
  template <typename T>
  TE_DEVICE static const T* in_block(int, const T* own) {
    return own;
  }
#endif
};

// Joins the warps' parts, four columns to a thread, and then the blocks' if they are a cluster.
template <typename Config>
TE_DEVICE void join_parts(const Params& params, const Work& work,
                          typename DecodeStorage<Config>::Results& shared) {
  constexpr int kQuads = DecodeStorage<Config>::kQuads, kBlocksAtOnce = 4;
  const Schedule& schedule = params.schedule;
  const float log2_unit = params.constants.log2_unit;
  const int rows = smaller(work.rows.real.end * schedule.packed_heads - work.row, Config::kRows);
  const int split = schedule.splits.remainder(work.part), blocks = schedule.cluster_size;

  const auto of_warps = [&](int item) {
    Part total = Part::empty();
    total.add<Config::kWarps>(Config::kWarps, log2_unit, [&](int warp) {
      const auto& row = shared.of_warp[warp][item / kQuads];
      return Part{row.out[item % kQuads], row.max, row.sum};
    });
    return total;
  };
  const auto of_blocks = [&](int item) {
    Part total = Part::empty();
    for (int first = 0; first < blocks; first += kBlocksAtOnce) {
      total.add<kBlocksAtOnce>(blocks - first, log2_unit, [&](int block) {
        return *Cluster::in_block(first + block, shared.of_block + item);
      });
    }
    return total;
  };

  if (blocks > 1) {
    TE_NO_UNROLL
    for (int item = threadIdx.x; item < rows * kQuads; item += Config::kThreads) {
      shared.of_block[item] = of_warps(item);
    }
    Cluster::sync();
  }
  TE_NO_UNROLL
  for (int item = threadIdx.x * blocks + (blocks > 1 ? split : 0); item < rows * kQuads;
       item += Config::kThreads * blocks) {
    const int column = item % kQuads * 4;
    if (column >= params.problem.head_v) continue;
    const Part total = blocks > 1 ? of_blocks(item) : of_warps(item);
    const LaneRows place = lane_rows<Config>(params, work, item / kQuads, work.head);
    const int row = place.index[0], head = place.head[0];
    if (params.parts.out) {
      total.store(params, first_part(params, work.rows, row, head) + split, column);
    } else {
      total.finish<typename Config::Element>(params, work.rows, row, head, column);
    }
  }
  if (blocks > 1) Cluster::sync();  // a block must outlast the others' reads
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads)
    decode_kernel(const __grid_constant__ Params params) {
  using Warp = WarpTile<Config>;
  constexpr int kStages = Config::kStages, kColumns = Warp::kColumns;
  auto& storage = shared_storage<DecodeStorage<Config>>();
  auto& shared = storage.operands;
  const Work work = work_of_block<Config>(params);
  if (!work.exists()) return;

  TileWalk<Config> walk(params, work, work.head), ahead(walk);
  const auto copy_next_tile = [&](int stage) {
    const auto copy = [&](auto& tile, const Tensor& tensor) {
      if (Config::kGeneral && params.inputs.page_table) {
        copy_from_pages<Config>(tile, tensor, params, work, ahead.column());
      } else {
        copy_operand<Config>(tile, tensor, work.columns, work.kv_head, ahead.column());
      }
    };
    if (ahead.done()) return;
    copy(shared.k[stage], params.inputs.k);
    copy(shared.v[stage], params.inputs.v);
    ahead.advance();
  };

  const int warp = threadIdx.x / 32, first_column = warp * kColumns;
  const LaneRows rows = lane_rows<Config>(params, work, lane_row(), work.head);
  Fragment<Config::kHeadV> out[1] = {};
  OnlineSoftmax<Warp> softmax;
  // The first steps only fill the stages.
  TE_NO_UNROLL
  for (int step = 0; !walk.done(); ++step) {
    await_copy_groups<kStages - 2>();
    copy_next_tile(step % kStages);
    if (step == 0) gather_packed_queries<Config, Config::kThreads>(shared.q, params, work, 0);
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (step < kStages - 1) continue;

    const int stage = (step + 1) % kStages;
    const ScoreTile tile{params, work, rows, walk.column() + first_column, walk.needs_mask()};
    walk.advance();
    Fragment<kColumns> scores[1] = {};
    multiply_by_transpose<Config>(scores, shared.q, shared.k[stage], first_column);
    KeepSigns<Warp, kColumns> kept;
    kept.draw(tile);
    Operand<kColumns> probs;
    softmax.update(tile, GlobalBias<Warp>{}, kept, scores[0], probs, [] {});
    softmax.rescale(out[0]);
    TE_UNROLL
    for (int key = 0; key < kColumns; key += 16) {
      multiply_step<typename Config::Element, true>(
          out, [&](int) -> auto& { return probs.step[key / 16]; }, shared.v[stage],
          first_column + key);
    }
  }

  const auto part = softmax.as_part(out[0]);
  __syncthreads();
  TE_UNROLL
  for (int half = 0; half < 2; ++half) {
    auto& row = storage.results.of_warp[warp][lane_row() + 8 * half];
    row.max = softmax.max(half), row.sum = softmax.sum(half);
    store_row(part, half, &row.out[0].x, Config::kHeadV);
  }
  __syncthreads();
  join_parts<Config>(params, work, storage.results);
}

}  // namespace te_attn::flash::sm80
