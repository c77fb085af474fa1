// The shape of a sliced kernel, which serves float32 and the heads that are too wide for the other
// kernels. One block does one work.
//
// The head is cut into slices, and each slice has a team of warps, one for every 16 rows. A team
// loads only its slice of each operand and makes only its slice of each result. So the teams have
// nothing to exchange but their shares of the scores.
#pragma once

#include "flash/tile/config.cuh"
#include "flash/tile/work.cuh"

namespace te_attn::flash::sliced {

template <typename ElementType, int kQk, int kV, int kSliceCount>
struct Slices : Heads<ElementType, kQk, kV> {
  static constexpr int kSlices = kSliceCount, kSliceQk = kQk / kSlices, kSliceV = kV / kSlices;
  static constexpr bool kValuesInKeys = false;
};

// For a v that is the first columns of k, as in absorbed MLA. One tile then serves as both.
template <typename ElementType, int kQk, int kV, int kSliceCount>
struct SharedSlices : Slices<ElementType, kQk, kV, kSliceCount> {
  static constexpr int kSliceV = kQk / kSliceCount;
  static constexpr bool kValuesInKeys = true;
};

// A bias and nothing else. To the other families a float32 one is rare.
struct Biased : Variant<kBias, kRare | kScaledBias> {};

template <typename HeadSlices, typename Features, Pass kPass, typename TensorCores, int kTileRows,
          int kTileColumns, int kBlocks>
struct Config : TileConfig<HeadSlices, Features, kPass, kTileRows, kTileColumns> {
  using Cores = TensorCores;
  static constexpr int kTeamThreads = 2 * kTileRows, kThreads = kTeamThreads * HeadSlices::kSlices;
  static constexpr int kBlocksPerSm = kBlocks;

  // The tensor cores take a float32 as two parts; see split.cuh.
  static constexpr bool kIsSplit = kIsFloat32<typename HeadSlices::Element>;
  static constexpr int kParts = kIsSplit ? 2 : 1;
  using Part = std::conditional_t<kIsSplit, __half, typename HeadSlices::Element>;

  TE_DEVICE static int slice() { return HeadSlices::kSlices > 1 ? threadIdx.x / kTeamThreads : 0; }
  TE_DEVICE static int team_thread() { return threadIdx.x % kTeamThreads; }
  TE_DEVICE static int strip_row() { return team_thread() / 32 * 16; }
};

// The description stays in shared memory, which spares the registers.
template <typename Config>
TE_DEVICE const Work& describe_in_shared(const Params& params, Work& work) {
  wait_for_previous_kernel();
  if (threadIdx.x == 0)
    describe_work<Config>(params, place_of<Config::kHoles>(params, blockIdx.x), work);
  __syncthreads();
  return work;
}

}  // namespace te_attn::flash::sliced
