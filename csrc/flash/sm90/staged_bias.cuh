// Tiles of a bias, as [queries, keys], on their way from TMA to the scores.
#pragma once

#include "flash/sm90/tma.cuh"
#include "flash/tile/score_changes.cuh"

namespace te_attn::flash::sm90 {

// A view of the buffers and their ring in a kernel's storage. A tile fills one buffer, or two if it
// is float32: one for each half of its keys.
template <typename Config, typename Storage>
class StagedBias {
  using Buffer = std::remove_extent_t<decltype(Storage::bias)>;
  static constexpr int kStages = std::extent_v<decltype(Storage::bias)>;

 public:
  TE_DEVICE StagedBias(const Params& params, Storage& shared) : params_(params), shared_(shared) {}

  // Run by a whole warp.
  TE_DEVICE void load(uint32_t tile, const CUtensorMap& map, int batch, int head, int query,
                      int key) const {
    const int* size = params_.inputs.bias.size;
    const int rows = params_.has_bias_by_key() ? kRepeatedBiasRows : Buffer::kRows;
    TE_NO_UNROLL
    for (int part = 0; part < parts(); ++part) {
      const uint32_t item = tile * parts() + part;
      Barrier& landed = shared_.bias_ring.acquire(item);
      if (elect_one_lane()) {
        landed.arrive_expecting(rows * Buffer::kSlabs * kSlabRowBytes);
        copy_bias(shared_.bias[item % kStages], map, smaller(batch, size[0] - 1),
                  smaller(head, size[1] - 1), query, key * parts() + part * Buffer::kColumns,
                  landed);
      }
      if (Config::kGeneral || kHoldsFloats) __syncwarp();
    }
  }

  // For a tile that has no scores.
  TE_DEVICE void load_nothing(uint32_t tile) const {
    for (uint32_t item = tile * parts(); item != (tile + 1) * parts(); ++item) {
      shared_.bias_ring.acquire(item);
      shared_.bias_ring.publish(item);
    }
  }

  TE_DEVICE void wait(uint32_t tile) const {
    shared_.bias_ring.wait(tile * parts());
    if (parts() == 2) shared_.bias_ring.wait(2 * tile + 1);
  }
  TE_DEVICE void release(uint32_t tile) const {
    fence_async_proxy();  // TMA must not overtake this warp's reads
    shared_.bias_ring.release(tile * parts());
    if (parts() == 2) shared_.bias_ring.release(2 * tile + 1);
  }

  // For the warp whose 16 rows start at `row`.
  TE_DEVICE void add_to(uint32_t tile, int row, Fragment<Config::kColumns>& scores) const {
    if (parts() == 1) {
      add_shared_bias<Config>(params_, shared_.bias[tile % kStages], row, scores, row_step());
    } else if constexpr (Config::kTransposed) {
      constexpr int kKeys = Buffer::kColumns / 2;
      add_floats_down(shared_.bias[(2 * tile + row / kKeys) % kStages], row % kKeys, scores);
    } else {
      add_floats_across(shared_.bias[2 * tile % kStages], shared_.bias[(2 * tile + 1) % kStages],
                        row, scores);
    }
  }

 private:
  static constexpr bool kHoldsFloats = Config::kRequired & kFloat32Bias;

  TE_DEVICE int parts() const { return Config::kGeneral ? params_.bias_words() : 1 + kHoldsFloats; }
  TE_DEVICE int row_step() const { return params_.has_bias_by_key() ? 0 : kSlabRowBytes; }
  TE_DEVICE void add(float& score, float bias) const {
    score = fmaf(score, params_.constants.product_weight, bias);
  }

  // The query is given as a multiple of 8 and the rest.
  template <typename Value>
  TE_DEVICE Value read(const Buffer& buffer, int eights, int rest, int key) const {
    const int offset = Buffer::offset_of(rest, 2 * key) + eights * row_step();
    return *reinterpret_cast<const Value*>(buffer.bytes + offset);
  }

  TE_DEVICE void add_floats_across(const Buffer& left, const Buffer& right, int row,
                                   Fragment<Config::kColumns>& scores) const {
    constexpr int kKeys = Buffer::kColumns / 2;
    TE_UNROLL
    for (int i = 0; i < Config::kColumns / 4; ++i) {
      const int half = i % 2, offset = i / 2 * 8;
      const float2 pair = read<float2>(offset < kKeys ? left : right, row + 8 * half, lane_row(),
                                       offset % kKeys + lane_column());
      add(scores.at(half, offset), pair.x), add(scores.at(half, offset + 1), pair.y);
    }
  }

  TE_DEVICE void add_floats_down(const Buffer& buffer, int key,
                                 Fragment<Config::kColumns>& scores) const {
    scores.for_each([&](float& score, int half, int offset) {
      add(score, read<float>(buffer, offset / 8 * 8, lane_column() + offset % 2,
                             key + 8 * half + lane_row()));
    });
  }

  const Params& params_;
  Storage& shared_;
};

}  // namespace te_attn::flash::sm90
