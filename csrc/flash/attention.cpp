#include "flash/attention.h"

#include "flash/driver.h"
#include "flash/passes.h"
#include "flash/support/support.h"

namespace te_attn::flash {
namespace {

constexpr int kChunk = 8;  // elements in the 16 bytes that the kernels move at a time
constexpr int kWidestValues = 256;

bool has_aligned_rows(const Tensor& matrix) {
  const int64_t counts = matrix.stride[0] | matrix.stride[1] | matrix.stride[2] | matrix.size[3];
  return matrix.stride[3] == 1 && counts % kChunk == 0 &&
         reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0;
}

// The matrix itself if the kernels can use it, or else scratch with rows padded to whole chunks.
Tensor writable(const Call& call, const Tensor& matrix) {
  if (has_aligned_rows(matrix)) return matrix;
  Tensor padded = matrix;
  padded.size[3] = round_up(matrix.size[3], kChunk);
  padded.data = call.allocate<uint16_t>(make_contiguous(padded));
  return padded;
}

void copy_if_apart(const Call& call, const Tensor& source, const Tensor& target) {
  if (source.data != target.data) copy_rows(call, source, target);
}

Tensor readable(const Call& call, const Tensor& matrix) {
  const Tensor usable = writable(call, matrix);
  copy_if_apart(call, matrix, usable);
  return usable;
}

// A wider output would not fit the registers, so each part of v has a forward of its own. They all
// write the same statistics.
void forward_by_parts_of_v(const Call& call, const Problem& problem, const Tensors& tensors) {
  const int width = tensors.inputs.v.size[3];
  for (int first = 0; first < width; first += kWidestValues) {
    Tensors part = tensors;
    for (Tensor* matrix : {&part.inputs.v, &part.outputs.out}) {
      matrix->data = matrix->at<uint16_t>(0, 0, 0, first);
      matrix->size[3] = smaller(width - first, kWidestValues);
    }
    forward(call, problem, part);
  }
}

void run_pass(const Call& call, const Problem& problem, const Tensors& given) {
  Tensors used = given;
  for (Tensor* input : {&used.inputs.q, &used.inputs.k, &used.inputs.v}) {
    *input = readable(call, *input);
  }
  if (!given.dout) {
    used.outputs.out = writable(call, given.outputs.out);
    forward_by_parts_of_v(call, problem, used);
    copy_if_apart(call, used.outputs.out, given.outputs.out);
    return;
  }
  used.outputs.out = readable(call, given.outputs.out);
  used.dout = readable(call, given.dout);
  constexpr Tensor Gradients::* kMatrices[] = {&Gradients::dq, &Gradients::dk, &Gradients::dv};
  for (auto which : kMatrices) used.gradients.*which = writable(call, given.gradients.*which);
  backward(call, problem, used);
  for (auto which : kMatrices) copy_if_apart(call, used.gradients.*which, given.gradients.*which);
}

}  // namespace

size_t workspace_bytes(const Target& target, const Problem& problem, const Tensors& tensors) {
  const Call call = Call::dry_run(target);
  run_pass(call, problem, tensors);
  return call.workspace_bytes();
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
