#include "flash/cpu/padding.h"

#include <cstring>

namespace te_attn::flash_cpu {
namespace {

// Calls visit(entry, row) for each padded row of a tensor that is shaped as `side`'s.
template <typename Visit>
void for_padded_rows(const Call& call, Span Sequence::* side, const Tensor& like, Visit visit) {
  const bool of_queries = side == &Sequence::q;
  const Rows& rows = of_queries ? call.inputs.q_rows : call.inputs.kv_rows;
  const bool is_packed = (of_queries ? call.problem.q : call.problem.kv).packed;
  if (!rows.cu_seqlens && !rows.padding) return;

  const int64_t length = like.size[1];
  std::vector<bool> is_real(like.size[0] * length);
  for (int batch = 0; batch < call.problem.batch; ++batch) {
    const Span& span = call.sequences[batch].*side;
    const int64_t first = is_packed ? span.start : batch * length;
    for (int row = span.real.begin; row < span.real.end; ++row) {
      is_real[first + row] = !rows.padding || !rows.padding[first + row];
    }
  }
  for (size_t index = 0; index < is_real.size(); ++index) {
    if (!is_real[index]) visit(index / length, index % length);
  }
}

void clear_row(const Call& call, const Tensor& matrix, int entry, int row) {
  const DType dtype = call.problem.dtype;
  const size_t bytes = matrix.size[3] * (dtype == DType::kFloat32 ? 4 : 2);
  for (int head = 0; head < matrix.size[2]; ++head) {
    std::memset(address(matrix, dtype, entry, row, head), 0, bytes);
  }
}

}  // namespace

void fill_padded_outputs(const Call& call) {
  const Outputs& outputs = call.outputs;
  for_padded_rows(call, &Sequence::q, outputs.out, [&](int entry, int row) {
    clear_row(call, outputs.out, entry, row);
    if (outputs.out_residual) clear_row(call, outputs.out_residual, entry, row);
    for (int head = 0; head < call.problem.heads; ++head) {
      if (outputs.lse) *outputs.lse.at<float>(entry, head, row) = -kInfinity;
      if (outputs.row_max) *outputs.row_max.at<float>(entry, head, row) = -kInfinity;
      if (outputs.lse_residual) *outputs.lse_residual.at<float>(entry, head, row) = 0;
    }
  });
}

void fill_padded_gradients(const Call& call, const Gradients& gradients) {
  for_padded_rows(call, &Sequence::q, gradients.dq,
                  [&](int entry, int row) { clear_row(call, gradients.dq, entry, row); });
  for_padded_rows(call, &Sequence::kv, gradients.dk, [&](int entry, int row) {
    clear_row(call, gradients.dk, entry, row);
    clear_row(call, gradients.dv, entry, row);
  });
}

}  // namespace te_attn::flash_cpu
