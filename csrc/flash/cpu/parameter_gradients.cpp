// The gradients of the bias and of the sink. Each task owns a part of the result and runs through
// all that is broadcast onto it, so nothing is expanded and no two threads add to one element.
#include <cmath>
#include <numeric>

#include "flash/cpu/score_gradients.h"
#include "flash/cpu/threads.h"

namespace te_attn::flash_cpu {
namespace {

constexpr int kPatchRows = 256, kPatchKeys = 512;

// A rectangle of the bias, in its own indices.
struct Patch {
  int batch, head;
  Range rows, keys;
};

class BiasWorker {
 public:
  explicit BiasWorker(const Backward& backward)
      : backward_(backward),
        call_(backward.call),
        dbias_(backward.gradients.dbias),
        block_(call_),
        differentiator_(call_) {}

  void run(const Patch& patch) {
    sums_.assign(size_of(patch.rows) * size_of(patch.keys), 0);
    const Range batches = sources(0, {patch.batch, patch.batch + 1}, {0, call_.problem.batch});
    const Range heads = sources(1, {patch.head, patch.head + 1}, {0, call_.problem.heads});
    for (int batch = batches.begin; batch < batches.end; ++batch) {
      for (int head = heads.begin; head < heads.end; ++head) add_head(patch, batch, head);
    }
    write(patch);
  }

 private:
  bool broadcasts(int axis) const { return dbias_.size[axis] == 1; }
  // The indices among `real` that read the part `owned` of an axis of the bias.
  Range sources(int axis, Range owned, Range real) const {
    return broadcasts(axis) ? real : owned.within(real);
  }

  void add_head(const Patch& patch, int batch, int head) {
    const Sequence& sequence = call_.sequences[batch];
    const Range rows = sources(2, patch.rows, sequence.q.real);
    const Range limit = sources(3, patch.keys, sequence.kv.real);
    if (sequence.keys_of_queries(call_.problem).seen_by_any(rows).within(limit).empty()) return;
    const Lanes lanes = Lanes::of_rows(batch, {head, head + 1}, rows);
    for (int64_t lane = lanes.begin; lane < lanes.end; lane += kBlockLanes) {
      block_.load(lanes.part(lane, kBlockLanes), backward_);
      block_.walk(limit, [&](auto& tile, auto& key_tile, Range keys) {
        const std::optional<ScoreGradients> found = differentiator_.of(tile, key_tile, keys);
        if (found) add_tile(patch, found->dscores, tile.lanes[0].row, keys.begin);
      });
    }
  }

  void add_tile(const Patch& patch, Scores dscores, int first_row, int first_key) {
    const int row_step = broadcasts(2) ? 0 : 1;
    const int key_step = broadcasts(3) ? 0 : size_of(patch.rows);
    double* const corner = sums_.data() + (first_row - patch.rows.begin) * row_step +
                           (first_key - patch.keys.begin) * key_step;
    for (int key = 0; key < dscores.keys; ++key) {
      for (int lane = 0; lane < dscores.lanes; ++lane) {
        corner[key * key_step + lane * row_step] += dscores.data[key * kTile + lane];
      }
    }
  }

  void write(const Patch& patch) const {
    const Problem& problem = call_.problem;
    const int rows = size_of(patch.rows), keys = size_of(patch.keys);
    float values[kPatchKeys];
    for (int row = 0; row < rows; ++row) {
      for (int key = 0; key < keys; ++key) values[key] = sums_[key * rows + row];
      call_.math.store(problem.bias_dtype, values, keys, problem.bias_scale,
                       address(dbias_, problem.bias_dtype, patch.batch, patch.head,
                               patch.rows.begin + row, patch.keys.begin));
    }
  }

  const Backward& backward_;
  const Call& call_;
  const Tensor& dbias_;
  QueryBlock<BackwardTile> block_;
  Differentiator differentiator_;
  std::vector<double> sums_;  // [key][row]; one element may gather every score of the call
};

class SinkWorker {
 public:
  explicit SinkWorker(const Backward& backward)
      : backward_(backward), call_(backward.call), rows_(2, call_.v_stride) {}

  void run(int head) {
    const float sink = *call_.inputs.sink.at<float>(head);
    double sum = 0;
    for (int batch = 0; batch < call_.problem.batch; ++batch) {
      const Range rows = call_.sequences[batch].q.real;
      for (Lane lane{batch, rows.begin, head}; lane.row < rows.end; ++lane.row) {
        const float lse = call_.statistic(call_.outputs.lse, lane);
        if (call_.is_hole(lane) || lse == -kInfinity) continue;
        const float prob = std::exp(sink - lse - backward_.lse_residual(lane));
        sum -= prob * backward_.load_delta(lane, rows_[0], rows_[1]);
      }
    }
    *backward_.gradients.dsink.at<float>(head) = sum;
  }

 private:
  const Backward& backward_;
  const Call& call_;
  Scratch rows_;
};

}  // namespace

void write_bias_gradient(const Backward& backward) {
  const auto [batches, heads, rows, keys] = backward.gradients.dbias.size;
  std::vector<Patch> patches;
  for (int batch = 0; batch < batches; ++batch) {
    for (int head = 0; head < heads; ++head) {
      for (int row = 0; row < rows; row += kPatchRows) {
        for (int key = 0; key < keys; key += kPatchKeys) {
          patches.push_back({batch,
                             head,
                             {row, smaller(row + kPatchRows, rows)},
                             {key, smaller(key + kPatchKeys, keys)}});
        }
      }
    }
  }
  run_tasks<BiasWorker>(backward.call.threads, patches, backward);
}

void write_sink_gradient(const Backward& backward) {
  std::vector<int> heads(backward.call.problem.heads);
  std::iota(heads.begin(), heads.end(), 0);
  run_tasks<SinkWorker>(backward.call.threads, heads, backward);
}

}  // namespace te_attn::flash_cpu
