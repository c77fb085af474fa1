// How every sm90 kernel starts.
#pragma once

#include "flash/sm90/sync.cuh"

namespace te_attn::flash::sm90 {

// The first warpgroup produces, and gives most of its registers to the others, which consume. Each
// role is called with the number of the warp within it.
//
// A kernel that reads nothing from the one before waits for it last, so that the next can still
// rely on both having ended.
template <typename Config, typename Storage, typename Produce, typename Consume>
TE_DEVICE void take_roles(Storage& shared, Produce produce, Consume consume,
                          bool needs_previous_kernel = true) {
  if (threadIdx.x == 0) {
    shared.init_barriers();
    fence_async_proxy();
  }
  __syncthreads();
  if (needs_previous_kernel) wait_for_previous_kernel();

  constexpr bool kIsShortOfRegisters =
      Config::kThreads * Config::kResidentBlocks > 2 * kGroupThreads;
  const int warp = warp_uniform(threadIdx.x / 32);
  // A group that widens e4m3 comes last, and has the producer's warp numbers plus four.
  const bool widens = Config::kWidensValues && warp >= kGroupWarps + Config::kConsumerWarps;
  // In this order ptxas puts the producer's code first, which saves a large kernel a microsecond.
  if (warp >= kGroupWarps && !widens) {
    if constexpr (kIsShortOfRegisters) take_registers<Config::kConsumerRegisters>();
    consume(warp - kGroupWarps);
  } else {
    if constexpr (kIsShortOfRegisters) give_up_registers<Config::kProducerRegisters>();
    produce(widens ? warp - Config::kConsumerWarps : warp);
  }
  if (!needs_previous_kernel) wait_for_previous_kernel();
}

}  // namespace te_attn::flash::sm90
