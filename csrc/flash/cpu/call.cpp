#include "flash/cpu/call.h"

namespace te_attn::flash_cpu {

Call::Call(const Problem& problem, const Inputs& inputs, const Outputs& outputs,
           const TileMath& math, int threads)
    : problem(problem),
      inputs(inputs),
      outputs(outputs),
      math(math),
      threads(threads),
      qk_stride(round_up(problem.head_qk, kWidestVector)),
      v_stride(round_up(problem.head_v, kWidestVector)) {
  for (int batch = 0; batch < problem.batch; ++batch) {
    Sequence sequence{real_span(problem.q, inputs.q_rows, batch, 2),
                      real_span(problem.kv, inputs.kv_rows, batch, 3)};
    if (inputs.page_table) {
      const int64_t capacity = int64_t{inputs.page_table.size[1]} * inputs.k.size[1];
      sequence.kv.real.end = static_cast<int>(smaller<int64_t>(sequence.kv.real.end, capacity));
    }
    sequences.push_back(sequence);
  }
}

Span Call::real_span(const Extent& extent, const Rows& rows, int batch, int score_axis) const {
  Span span = span_of(extent, rows, batch);
  Range& real = span.real;
  // A packed sequence that is longer than promised must not run off the bias or the mask.
  for (const Tensor* tensor : {&inputs.bias, &inputs.mask}) {
    if (tensor->size[score_axis] > 1) real.end = smaller(real.end, tensor->size[score_axis]);
  }
  while (!real.empty() && hides(rows, extent, batch, real.end - 1)) --real.end;
  while (!real.empty() && hides(rows, extent, batch, real.begin)) ++real.begin;
  return span;
}

void* Call::key_row(const Tensor& tensor, int batch, int key, int kv_head) const {
  int entry = problem.kv.packed ? 0 : batch, row = sequences[batch].kv.start + key;
  if (inputs.page_table) {
    const int page_size = tensor.size[1];
    entry = clamped(*inputs.page_table.at<int>(batch, key / page_size), 0, tensor.size[0] - 1);
    row = key % page_size;
  }
  if (has_e4m3_keys()) return tensor.at<uint8_t>(entry, row, kv_head);
  return address(tensor, problem.dtype, entry, row, kv_head);
}

std::vector<Lanes> Call::query_blocks() const {
  constexpr int kTasksPerThread = 8;
  int64_t all_lanes = 0;
  for (const Sequence& sequence : sequences) {
    all_lanes += int64_t{size_of(sequence.q.real)} * problem.heads;
  }
  const int64_t share = all_lanes / (threads * kTasksPerThread) / kTile * kTile;
  const int block = static_cast<int>(clamped<int64_t>(share, kTile, kBlockLanes));

  std::vector<Lanes> blocks;
  for (int batch = 0; batch < problem.batch; ++batch) {
    for (int kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      const Lanes lanes = lanes_of(batch, kv_head);
      // Late rows first: under a causal mask they take longest.
      for (int64_t index = ceil_div<int64_t>(lanes.end - lanes.begin, block); index-- > 0;) {
        blocks.push_back(lanes.part(lanes.begin + index * block, block));
      }
    }
  }
  return blocks;
}

}  // namespace te_attn::flash_cpu
