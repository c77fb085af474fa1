// The loading warpgroup of every pass. Each warp runs a loop of its own, so that none waits behind
// another's buffer.
#pragma once

#include "flash/sm90/storage.cuh"
#include "flash/sm90/tma.cuh"
#include "flash/tile/operand_pair.cuh"
#include "flash/tile/walk.cuh"

namespace te_attn::flash::sm90 {

template <typename Config>
class Producer {
  using Shared = Storage<Config>;
  static constexpr bool kTransposed = Config::kTransposed;

 public:
  TE_DEVICE Producer(const Params& params, const TensorMaps& maps, Shared& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  TE_DEVICE void run(int warp) {
    if (warp == 0) {
      shared_.works.produce(params_);
    } else if (warp == 1) {
      shared_.works.for_each([&](const Work& work, uint32_t item) {
        load_held(work, item);
        if constexpr (Config::kCanStageBias) load_bias(work);
      });
    } else if (warp == 2) {
      shared_.works.for_each([&](const Work& work, uint32_t) { load_first(work); });
    } else {
      shared_.works.for_each([&](const Work& work, uint32_t) { load_second(work); });
    }
  }

 private:
  // Calls load(head, column) on one lane for each streamed tile, once `ring` has room for it.
  template <int kStages, typename Load>
  TE_DEVICE void stream(const Work& work, Ring<kStages>& ring, Load load) {
    const int heads = kTransposed ? params_.schedule.heads_per_work : 1;
    for (int head = work.head; head < work.head + heads; ++head) {
      TileWalk<Config> walk(params_, work, head);
      if (Config::kPass == Pass::kForward) walk.at_least_one_tile();
      for (; !walk.done(); walk.advance(), ++tile_) {
        Barrier& landed = ring.acquire(tile_);
        if (elect_one_lane()) load(head, walk.column(), ring.stage_of(tile_), landed);
      }
    }
  }

  TE_DEVICE void load_held(const Work& work, uint32_t item) {
    const OperandPair held = operand_pair<kTransposed>(params_);
    const int head = kTransposed ? work.kv_head : work.head;
    const MappedRows first(maps_.held_first, held.first, work.rows, head);
    const MappedRows second(maps_.held_second, held.second, work.rows, head);
    // With one buffer the consumers wait for this load, so it had better come from L2.
    if (Config::kHeldStages == 1 && item > 0 && elect_one_lane()) {
      for (int row = work.row; row < work.row + Config::kRows; row += kGroupRows) {
        first.prefetch<Config::kHeadQk>(row);
        if (Config::kFirstGradient) second.prefetch<Config::kHeadV>(row);
      }
    }
    const int stage = item % Config::kHeldStages;
    TE_NO_UNROLL
    for (int group = 0; group < Config::kGroups; ++group) {
      Barrier& landed = shared_.held_ring[group].acquire(item);
      if (!elect_one_lane()) continue;
      const int row = work.row + group * kGroupRows;
      landed.arrive_expecting(Shared::HeldFirst::kBytes +
                              Config::kFirstGradient * Shared::HeldSecond::kBytes);
      first.copy_to(shared_.held_first[stage][group], row, landed);
      if constexpr (Config::kFirstGradient) {
        second.copy_to(shared_.held_second[stage][group], row, landed);
      }
    }
  }

  TE_DEVICE MappedRows streamed(const CUtensorMap& map, const Tensor& tensor, const Work& work,
                                int head) const {
    return {map, tensor, work.columns, kTransposed ? head : work.kv_head};
  }

  TE_DEVICE void load_first(const Work& work) {
    stream(work, shared_.first_ring, [&](int head, int column, int stage, Barrier& landed) {
      constexpr int kBytes = Config::kColumns * sizeof(float);
      const QueryScratch& scratch = params_.queries;
      const bool has_base = Config::kFeatured && scratch.base;
      landed.arrive_expecting(Shared::First::kBytes + (kTransposed ? (2 + has_base) * kBytes : 0));
      streamed(maps_.first, operand_pair<!kTransposed>(params_).first, work, head)
          .copy_to(shared_.first[stage], column, landed);
      if constexpr (kTransposed) {
        const int64_t index = scratch_index(params_, work, head, column);
        auto& statistics = shared_.statistics[stage];
        copy_bytes(statistics.shifts, scratch.shift + index, kBytes, landed);
        copy_bytes(statistics.deltas, scratch.delta + index, kBytes, landed);
        if (has_base) copy_bytes(statistics.bases, scratch.base + index, kBytes, landed);
      }
    });
  }

  TE_DEVICE void load_second(const Work& work) {
    stream(work, shared_.second_ring, [&](int head, int column, int stage, Barrier& landed) {
      landed.arrive_expecting(Shared::Second::kBytes);
      streamed(maps_.second, operand_pair<!kTransposed>(params_).second, work, head)
          .copy_to(shared_.second[stage], column, landed);
    });
  }

  TE_DEVICE void load_bias(const Work& work) {
    if (!params_.stages_bias) return;
    stream(work, shared_.bias_ring, [&](int head, int column, int stage, Barrier& landed) {
      const int* size = params_.inputs.bias.size;
      landed.arrive_expecting(Shared::Bias::kBytes);
      copy_bias(shared_.bias[stage], maps_.bias, smaller(work.batch, size[0] - 1),
                smaller(head, size[1] - 1), kTransposed ? column : work.row,
                kTransposed ? work.row : column, landed);
    });
  }

  const Params& params_;
  const TensorMaps& maps_;
  Shared& shared_;
  uint32_t tile_ = 0;
};

}  // namespace te_attn::flash::sm90
