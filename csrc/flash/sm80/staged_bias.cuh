// A tile of the bias. A kernel that is sure of a bias, and so of aligned 16-bit rows, copies it to
// shared memory along with its operands. Any other reads it from global memory as it goes.
#pragma once

#include "flash/sm80/copy.cuh"

namespace te_attn::flash::sm80 {

template <typename Config>
struct SharedBias {
  static constexpr bool kTransposed = Config::kTransposed;
  static_assert(Config::kStrips == 1);

  SharedTile<kTransposed ? Config::kColumns : Config::kRows,
             kTransposed ? Config::kRows : Config::kColumns>
      values;

  TE_DEVICE void copy(const Params& params, const Work& work, int head, int column) {
    const Tensor& bias = params.inputs.bias;
    const int query = kTransposed ? column : work.row, key = kTransposed ? work.row : column;
    // Every block reads the same few lines of a small bias, which would queue up at L2.
    gather_rows<Config::kThreads, true>(values, bias.size[3] - key, bias.data, [&](int row) {
      return bias.at<uint16_t>(work.batch, head, smaller(query + row, bias.size[2] - 1), key);
    });
  }
  TE_DEVICE void add_to(const ScoreTile& tile, Fragment<Config::kColumns>& scores) const {
    add_shared_bias<Config>(tile.params, values, Config::strip_row(0), scores);
  }
};

template <typename Config>
struct UnstagedBias : GlobalBias<Config> {
  TE_DEVICE void copy(const Params&, const Work&, int, int) {}
};

template <typename Config>
using BiasTile =
    std::conditional_t<(Config::kRequired & kBias) != 0, SharedBias<Config>, UnstagedBias<Config>>;

}  // namespace te_attn::flash::sm80
