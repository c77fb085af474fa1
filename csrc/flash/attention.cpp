#include "flash/attention.h"

#include "flash/driver.h"
#include "flash/eight_bits.h"
#include "flash/passes.h"
#include "flash/sliced/choice.h"
#include "flash/support/support.h"

namespace te_attn::flash {
namespace {

constexpr int kChunkBytes = 16;  // that the kernels move at a time
constexpr int kWidthStep = 8;    // of a row, in elements

bool has_aligned_rows(const Tensor& matrix, DType dtype) {
  const int64_t strides = matrix.stride[0] | matrix.stride[1] | matrix.stride[2];
  const uintptr_t bytes = strides * element_bytes(dtype) | reinterpret_cast<uintptr_t>(matrix.data);
  return matrix.stride[3] == 1 && matrix.size[3] % kWidthStep == 0 && bytes % kChunkBytes == 0;
}

// The matrix itself if the kernels can use it, or else scratch with rows padded to whole chunks.
Tensor writable(const Call& call, const Tensor& matrix, DType dtype) {
  if (!matrix || has_aligned_rows(matrix, dtype)) return matrix;
  Tensor padded = matrix;
  padded.size[3] = round_up(matrix.size[3], kWidthStep);
  padded.data = call.allocate<uint8_t>(make_contiguous(padded) * element_bytes(dtype));
  return padded;
}

void copy_if_apart(const Call& call, const Tensor& source, const Tensor& target, DType dtype) {
  if (source.data != target.data) copy_rows(call, source, target, dtype);
}

Tensor readable(const Call& call, const Tensor& matrix, DType dtype) {
  const Tensor usable = writable(call, matrix, dtype);
  copy_if_apart(call, matrix, usable, dtype);
  return usable;
}

// Outside the sliced family a wider output would not fit the registers, so each part of v has a
// forward of its own. They all write the same statistics.
void forward_by_parts_of_v(const Call& call, const Problem& problem, const Tensors& tensors) {
  if (sliced::serves(call.target, problem, tensors.inputs, Pass::kForward)) {
    return forward(call, problem, tensors);
  }
  constexpr int kWidestValues = sliced::kWidestWholeHead;
  const int width = tensors.outputs.out.size[3];
  for (int first = 0; first < width; first += kWidestValues) {
    Tensors part = tensors;
    for (Tensor* matrix : {&part.inputs.v, &part.outputs.out, &part.outputs.out_residual}) {
      if (!*matrix) continue;
      const int in_column = width / matrix->size[3];  // two, for e4m3
      matrix->data = matrix->at<uint16_t>(0, 0, 0, first / in_column);
      matrix->size[3] = smaller(width - first, kWidestValues) / in_column;
    }
    forward(call, problem, part);
  }
}

void run_pass(const Call& call, Problem problem, const Tensors& given) {
  const DType dtype = problem.dtype;
  Tensors used = given;
  if (problem.encoding != Encoding::kWide) prepare_e4m3(call, problem, used);
  for (Tensor* input : {&used.inputs.q, &used.inputs.k, &used.inputs.v}) {
    *input = readable(call, *input, dtype);
  }
  if (problem.fp8) prepare_int8(call, problem, used);
  constexpr Tensor Outputs::* kOutputs[] = {&Outputs::out, &Outputs::out_residual};
  if (!given.dout) {
    for (auto which : kOutputs) used.outputs.*which = writable(call, given.outputs.*which, dtype);
    forward_by_parts_of_v(call, problem, used);
    for (auto which : kOutputs)
      copy_if_apart(call, used.outputs.*which, given.outputs.*which, dtype);
    return;
  }
  for (auto which : kOutputs) used.outputs.*which = readable(call, given.outputs.*which, dtype);
  used.dout = readable(call, given.dout, dtype);
  constexpr Tensor Gradients::* kMatrices[] = {&Gradients::dq, &Gradients::dk, &Gradients::dv};
  for (auto which : kMatrices) {
    used.gradients.*which = writable(call, given.gradients.*which, dtype);
  }
  backward(call, problem, used);
  for (auto which : kMatrices) {
    copy_if_apart(call, used.gradients.*which, given.gradients.*which, dtype);
  }
}

}  // namespace

size_t workspace_bytes(const Target& target, const Problem& problem, const Tensors& tensors) {
  const Call call = Call::dry_run(target);
  run_pass(call, problem, tensors);
  return call.workspace_bytes();
}

std::vector<KernelInstance> uncompiled_kernels(const Target& target, const Problem& problem,
                                               const Tensors& tensors) {
  std::vector<KernelInstance> launches;
  Call call = Call::dry_run(target);
  call.run_time_launches = &launches;
  run_pass(call, problem, tensors);
  return launches.empty() ? launches : target.run_time->missing(launches);
}

void run(const Target& target, const Problem& problem, const Tensors& tensors, void* workspace,
         cudaStream_t stream) {
  ensure_context(target.device);
  run_pass(Call(target, workspace, stream), problem, tensors);
}

void prepare_mask(const Target& target, const Tensor& mask, void* buffer, cudaStream_t stream) {
  ensure_context(target.device);
  pack_mask(Call(target, nullptr, stream), mask, view_packed_mask(mask, buffer));
}

}  // namespace te_attn::flash
