// The shape of an sm80 kernel. One block does one work.
#pragma once

#include "flash/tile/config.cuh"
#include "flash/tile/work.cuh"

namespace te_attn::flash::sm80 {

template <typename HeadSizes, typename Features, Pass kPass, int kWarpCount, int kStripCount,
          int kColumns, int kBlocks = 1>
struct Config : TileConfig<HeadSizes, Features, kPass, 16 * kWarpCount * kStripCount, kColumns> {
  static constexpr int kWarps = kWarpCount, kStrips = kStripCount, kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = kBlocks;

  // The first row of one of this warp's strips.
  TE_DEVICE static int strip_row(int strip) { return (threadIdx.x / 32 * kStrips + strip) * 16; }
};

template <typename Config>
TE_DEVICE Work work_of_block(const Params& params) {
  wait_for_previous_kernel();
  Work work;
  describe_work<Config>(params, place_of<Config::kHoles>(params, blockIdx.x), work);
  return work;
}

}  // namespace te_attn::flash::sm80
