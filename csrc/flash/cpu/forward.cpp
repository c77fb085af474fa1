// The forward pass: each task takes a block of queries through the keys with a running softmax.
#include <algorithm>
#include <cmath>

#include "flash/cpu/padding.h"
#include "flash/cpu/scorer.h"
#include "flash/cpu/threads.h"

namespace te_attn::flash_cpu {
namespace {

struct ForwardTile : QueryTile {
  explicit ForwardTile(const Call& call) : QueryTile(call), out(0, call.v_stride) {}

  void load(const Call& call, Lanes source) {
    QueryTile::load(call, source);
    out.assign_zeros(count);
    std::fill_n(softmax.max, kTile, -kInfinity);
    std::fill_n(softmax.sum, kTile, 0.f);
  }

  Scratch out;  // not yet divided by the sum
  SoftmaxState softmax{};
};

class ForwardWorker {
 public:
  explicit ForwardWorker(const Call& call) : call_(call), block_(call), scorer_(call) {}

  void run(Lanes lanes) {
    block_.load(lanes);
    block_.walk(call_.sequences[lanes.batch].kv.real,
                [&](auto& tile, auto& key_tile, Range keys) { attend(tile, key_tile, keys); });
    for (ForwardTile& tile : block_) {
      for (int index = 0; index < tile.count; ++index) {
        if (!call_.is_hole(tile.lanes[index])) finish(tile, index);
      }
    }
  }

 private:
  void attend(ForwardTile& tile, const KeyTile& key_tile, Range keys) {
    const std::optional<Scores> weights = scorer_.scores(tile, key_tile, keys);
    if (!weights) return;
    call_.math.softmax_step(*weights, tile.softmax);
    if (const float* kept = scorer_.dropout_factors(tile, keys)) call_.math.scale(*weights, kept);
    add_over_keys(call_.math, *weights, tile.strips(keys), key_tile.v(keys.begin),
                  call_.problem.head_v, tile.out, tile.softmax.rescale);
  }

  void finish(ForwardTile& tile, int index) const {
    const Outputs& outputs = call_.outputs;
    const Lane lane = tile.lanes[index];
    float max = tile.softmax.max[index], sum = tile.softmax.sum[index], rescale = 1;
    if (outputs.row_max) {  // comparisons pass over a NaN score, and the sum does not
      call_.statistic(outputs.row_max, lane) = std::isnan(sum) && max != kInfinity ? sum : max;
    }

    const float sink = call_.inputs.sink ? *call_.inputs.sink.at<float>(lane.head) : -kInfinity;
    if (sink != -kInfinity) {
      const float joint_max = larger(max, sink);
      rescale = std::exp(max - joint_max);
      sum = sum * rescale + std::exp(sink - joint_max);
      max = joint_max;
    }

    const float log_sum = std::log(sum), lse = max + log_sum;
    if (outputs.lse) call_.statistic(outputs.lse, lane) = lse;
    if (outputs.lse_residual) {
      call_.statistic(outputs.lse_residual, lane) = sum == 0 ? 0 : (max - lse) + log_sum;
    }
    write_output(lane, tile.out[index], sum == 0 ? kInfinity : sum / rescale);
  }

  void write_output(Lane lane, float* row, float sum) const {
    const TileMath& math = call_.math;
    const Outputs& outputs = call_.outputs;
    const DType dtype = call_.problem.dtype;
    const int width = call_.problem.head_v;
    math.divide(row, width, sum);  // with a reciprocal, values of 1 would not always give 1
    math.store(dtype, row, width, 1, call_.query_row(outputs.out, lane));
    if (outputs.out_residual) {
      math.store_residual(dtype, row, width, call_.query_row(outputs.out_residual, lane));
    }
  }

  const Call& call_;
  QueryBlock<ForwardTile> block_;
  Scorer scorer_;
};

}  // namespace

void forward(const Call& call) {
  fill_padded_outputs(call);
  run_tasks<ForwardWorker>(call.threads, call.query_blocks(), call);
}

}  // namespace te_attn::flash_cpu
