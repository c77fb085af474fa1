// Barriers, and the rings of buffers that are built from them.
#pragma once

#include "flash/tile/ptx.cuh"

namespace te_attn::flash::sm90 {

constexpr int kGroupThreads = 128, kGroupWarps = 4, kGroupRows = 64;

TE_DEVICE bool elect_one_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Makes the writes to shared memory that this thread has made or seen visible to wgmma and TMA.
TE_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kRegisters>
TE_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TE_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

class Barrier {
 public:
  TE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  TE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  // One arrival for the whole warp.
  TE_DEVICE void arrive_warp() {
    __syncwarp();
    if (lane_index() == 0) arrive();
  }
  TE_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Returns once the phase of this parity is over. A debug build traps after about two seconds.
  TE_DEVICE void wait(uint32_t parity) const {
#ifdef TE_ATTN_DEBUG
    for (const long long start = clock64(); !has_passed(parity);) {
      if (clock64() - start > 1ll << 32) __trap();
    }
#else
    while (!has_passed(parity)) {
    }
#endif
  }

  TE_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  TE_DEVICE bool has_passed(uint32_t parity) const {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "selp.b32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(address()), "r"(parity)
        : "memory");
    return passed;
  }

  uint64_t state_;
};

// A block that loads a count in global memory sees what the blocks that raised it had written.
TE_DEVICE void add_releasing(int* count, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(count), "r"(amount) : "memory");
}
TE_DEVICE int load_acquiring(const int* count) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

// Hands kStages buffers back and forth between their writers and their readers. Each side counts
// the items that it has dealt with; item n lives in buffer stage_of(n).
template <int kStages>
class Ring {
 public:
  TE_DEVICE static uint32_t stage_of(uint32_t item) { return item % kStages; }

  TE_DEVICE void init(int reading_warps, int writing_warps = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(writing_warps);
      empty_[stage].init(reading_warps);
    }
  }

  // Waits until the item's buffer is free, and gives the barrier that announces it.
  TE_DEVICE Barrier& acquire(uint32_t item) {
    empty_[stage_of(item)].wait(lap_of(item) ^ 1);
    return full_[stage_of(item)];
  }
  TE_DEVICE void publish(uint32_t item) { full_[stage_of(item)].arrive_warp(); }
  TE_DEVICE void wait(uint32_t item) const { full_[stage_of(item)].wait(lap_of(item)); }
  TE_DEVICE void release(uint32_t item) { empty_[stage_of(item)].arrive_warp(); }
  TE_DEVICE void wait_until_released(uint32_t item) const {
    empty_[stage_of(item)].wait(lap_of(item));
  }

 private:
  TE_DEVICE static uint32_t lap_of(uint32_t item) { return item / kStages % 2; }

  Barrier full_[kStages], empty_[kStages];
};

// The consumer warpgroups take turns at the tensor cores, so that one multiplies while the others
// exponentiate.
template <int kGroups>
class Turns {
 public:
  TE_DEVICE explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }
  TE_DEVICE void wait() const {
    asm volatile("bar.sync %0, %1;" ::"r"(kFirstBarrier + group_), "n"(2 * kGroupThreads)
                 : "memory");
  }
  TE_DEVICE void pass() const {
    const int next = group_ == kGroups - 1 ? 0 : group_ + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(kFirstBarrier + next), "n"(2 * kGroupThreads)
                 : "memory");
  }

 private:
  static constexpr int kFirstBarrier = 8;
  int group_;
};

struct NoTurns {
  TE_DEVICE explicit NoTurns(int) {}
  TE_DEVICE void wait() const {}
  TE_DEVICE void pass() const {}
};

template <int kGroups>
TE_DEVICE void sync_consumers() {
  asm volatile("bar.sync 7, %0;" ::"n"(kGroups * kGroupThreads) : "memory");
}

TE_DEVICE void sync_group(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kGroupThreads) : "memory");
}

// Whether it is true for any thread of the group, all of which must ask.
TE_DEVICE bool any_in_group(int group, bool condition) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(1 + group), "n"(kGroupThreads), "r"(int{condition}));
  return warp_uniform(any);
}

}  // namespace te_attn::flash::sm90
