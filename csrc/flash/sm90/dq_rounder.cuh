// Rounding dq after the one-pass backward would leave the tensor cores idle. So a spare warp of
// each block rounds its share of the heads that are finished, for as long as the block has work.
// Nothing waits for it, and finish_sums does whatever it leaves.
#pragma once

#include "flash/sm90/tma.cuh"
#include "flash/sm90/work_queue.cuh"
#include "flash/tile/rounding.cuh"

namespace te_attn::flash::sm90 {

TE_DEVICE int* finished_works_of(const Params& params, int batch, int kv_head) {
  return params.dq_progress.finished_works + batch * params.problem.kv_heads + kv_head;
}

// Called by the lane that has made a work's additions to dq.
TE_DEVICE void announce_additions(const Params& params, const Work& work) {
  await_arrivals();
  add_releasing(finished_works_of(params, work.batch, work.kv_head), 1);
}

template <typename Config>
class DqRounder {
 public:
  TE_DEVICE DqRounder(const Params& params, const WorkQueue<Config>& works)
      : params_(params), works_(works) {}

  // The blocks take the strips in turn, in the order in which the schedule finishes them.
  TE_DEVICE void run() const {
    const Problem& problem = params_.problem;
    int strip = blockIdx.x;
    for (int batch = 0; batch < problem.batch; ++batch) {
      const Side queries = queries_of(params_, batch);
      const int strips = ceil_div(queries.real.end, kStripRows), works = works_per_key_head(batch);
      for (int head = 0; head < problem.heads; ++head, strip -= strips) {
        if (strip < strips && !await_works(batch, head, works)) return;
        for (; strip < strips; strip += gridDim.x) {
          if (works_.has_run_out()) return;
          round_strip(queries, batch, head, strip * kStripRows);
        }
      }
    }
  }

 private:
  static constexpr int kStripRows = GradientSums::kStripRows;
  static constexpr int kColumns = 32;  // a producer has few registers
  static constexpr int kPollingNanoseconds = 1000;

  TE_DEVICE int works_per_key_head(int batch) const {
    const Schedule& schedule = params_.schedule;
    const int keys = side_of(params_, batch, true).real.end;
    return ceil_div(keys, Config::kRows) * (schedule.heads / params_.problem.kv_heads);
  }

  // False if the block ran out of works first.
  TE_DEVICE bool await_works(int batch, int head, int works) const {
    const int* finished = finished_works_of(params_, batch, params_.group.quotient(head));
    while (!__all_sync(kAllLanes, load_acquiring(finished) == works)) {
      if (works_.has_run_out()) return false;
      __nanosleep(kPollingNanoseconds);
    }
    return true;
  }

  TE_DEVICE void round_strip(const Side& queries, int batch, int head, int row) const {
    const GradientSums& sums = params_.dq_sums;
    const int64_t scratch_row = sums.rows.first_of(params_.problem.q, batch, queries.start) + row;
    const StripOfSums<typename Config::Element, kColumns> strip{params_, sums, queries,    batch,
                                                                head,    row,  scratch_row};
    TE_NO_UNROLL
    for (int column = 0; column < sums.width; column += kColumns) {
      strip.template store<Config::kHoles>(
          strip.load(head, column), params_.constants.gradient_scale, params_.gradients.dq, column);
    }
    params_.dq_progress.is_rounded[sums.strip_number(head, scratch_row)] = true;
  }

  const Params& params_;
  const WorkQueue<Config>& works_;
};

}  // namespace te_attn::flash::sm90
