// The gradients of q, k and v. Every element is summed by one thread in one order, so the bits do
// not depend on the number of threads.
#include <cmath>

#include "flash/cpu/padding.h"
#include "flash/cpu/score_gradients.h"
#include "flash/cpu/threads.h"

namespace te_attn::flash_cpu {
namespace {

constexpr int kKeysPerTask = 4 * kTile;

struct Task {
  Lanes lanes;
  Range keys;
  bool writes_dq, writes_dkv;
};

class BackwardWorker {
 public:
  explicit BackwardWorker(const Backward& backward)
      : backward_(backward),
        call_(backward.call),
        block_(call_),
        differentiator_(call_),
        dk_(0, call_.qk_stride),
        dv_(0, call_.v_stride) {}

  void run(const Task& task) {
    if (task.writes_dkv) {
      dk_.assign_zeros(size_of(task.keys));
      dv_.assign_zeros(size_of(task.keys));
    }
    for (int64_t lane = task.lanes.begin; lane < task.lanes.end; lane += kBlockLanes) {
      const Lanes lanes = task.lanes.part(lane, kBlockLanes);
      if (!task.writes_dq && !sees_any(lanes, task.keys)) continue;
      block_.load(lanes, backward_);
      block_.walk(task.keys, [&](auto& tile, auto& key_tile, Range keys) {
        accumulate(task, tile, key_tile, keys);
      });
      if (task.writes_dq) write_dq();
    }
    if (task.writes_dkv) write_dkv(task);
  }

 private:
  bool sees_any(Lanes lanes, Range keys) const {
    const Band band = call_.sequences[lanes.batch].keys_of_queries(call_.problem);
    return !band.seen_by_any(lanes.rows()).within(keys).empty();
  }

  void accumulate(const Task& task, BackwardTile& tile, const KeyTile& key_tile, Range keys) {
    const TileMath& math = call_.math;
    const int head_qk = call_.problem.head_qk, head_v = call_.problem.head_v;
    const std::optional<ScoreGradients> found = differentiator_.of(tile, key_tile, keys);
    if (!found) return;
    if (found->softcap_derivative) math.scale(found->dscores, found->softcap_derivative);
    const Strips strips = tile.strips(keys);
    if (task.writes_dq) {
      add_over_keys(math, found->dscores, strips, key_tile.k(keys.begin), head_qk, tile.dq);
    }
    if (task.writes_dkv) {
      const int row = keys.begin - task.keys.begin;
      add_over_lanes(math, found->dscores, strips, tile.queries.rows, head_qk, dk_[row]);
      add_over_lanes(math, found->probs, strips, tile.dout.rows, head_v, dv_[row]);
    }
  }

  void write_dq() {
    const Problem& problem = call_.problem;
    for (const BackwardTile& tile : block_) {
      for (int index = 0; index < tile.count; ++index) {
        if (call_.is_hole(tile.lanes[index])) continue;
        call_.math.store(problem.dtype, tile.dq[index], problem.head_qk, problem.scale,
                         call_.query_row(backward_.gradients.dq, tile.lanes[index]));
      }
    }
  }

  void write_dkv(const Task& task) const {
    const int batch = task.lanes.batch, kv_head = task.lanes.heads.begin / call_.group();
    const auto write_rows = [&](const Scratch& rows, const Tensor& tensor) {
      for (int key = task.keys.begin; key < task.keys.end; ++key) {
        if (call_.is_hole(batch, key)) continue;
        call_.math.store(call_.problem.dtype, rows[key - task.keys.begin], tensor.size[3], 1,
                         call_.key_row(tensor, batch, key, kv_head));
      }
    };
    write_rows(dk_, backward_.gradients.dk);
    write_rows(dv_, backward_.gradients.dv);
  }

  const Backward& backward_;
  const Call& call_;
  QueryBlock<BackwardTile> block_;
  Differentiator differentiator_;
  Scratch dk_, dv_;
};

// A task per key-value head of a sequence needs five matrix products a tile. Separate tasks for dq
// and for dk and dv need seven, but can be cut as finely as the threads require.
bool whole_heads_are_faster(const Call& call) {
  double total = 0, longest = 0;
  for (const Sequence& sequence : call.sequences) {
    const double scores = 1.0 * size_of(sequence.q.real) * size_of(sequence.kv.real);
    total += scores * call.problem.kv_heads;
    longest = larger(longest, scores);
  }
  if (total == 0 || call.threads == 1) return true;
  const double rounds = std::ceil(total / longest / call.threads);
  return 5 * rounds * longest <= 7 * total / call.threads;
}

std::vector<Task> divide(const Call& call) {
  const bool whole = whole_heads_are_faster(call);
  std::vector<Task> tasks;
  for (int batch = 0; batch < call.problem.batch; ++batch) {
    const Range keys = call.sequences[batch].kv.real;
    for (int kv_head = 0; kv_head < call.problem.kv_heads; ++kv_head) {
      const Lanes lanes = call.lanes_of(batch, kv_head);
      if (whole) {
        tasks.push_back({lanes, keys, true, true});
        continue;
      }
      for (int first = 0; first < keys.end; first += kKeysPerTask) {
        const Range part = keys.within({first, first + kKeysPerTask});
        if (!part.empty()) tasks.push_back({lanes, part, false, true});
      }
    }
  }
  if (whole) return tasks;
  for (const Lanes& lanes : call.query_blocks()) {
    tasks.push_back({lanes, call.sequences[lanes.batch].kv.real, true, false});
  }
  return tasks;
}

}  // namespace

void backward(const Call& call, const Tensor& dout, const Tensor& dlse,
              const Gradients& gradients) {
  const Backward arguments{call, dout, dlse, gradients};
  fill_padded_gradients(call, gradients);
  run_tasks<BackwardWorker>(call.threads, divide(call), arguments);
  if (gradients.dbias) write_bias_gradient(arguments);
  if (gradients.dsink) write_sink_gradient(arguments);
}

}  // namespace te_attn::flash_cpu
