#include "flash/eight_bits.h"

#include "flash/dispatch.h"
#include "flash/make_params.h"
#include "flash/support/eight_bits.h"

namespace te_attn::flash {
namespace {

constexpr int kChunkBytes = 16;

Tensor as_pairs(const Call& call, Tensor matrix) {
  const int64_t bytes = matrix.stride[0] | matrix.stride[1] | matrix.stride[2] |
                        reinterpret_cast<uintptr_t>(matrix.data);
  if (matrix.stride[3] != 1 || bytes % kChunkBytes) matrix = copy_e4m3(call, matrix);
  for (int axis = 0; axis < 3; ++axis) matrix.stride[axis] /= 2;
  matrix.size[3] /= 2;
  return matrix;
}

Params params_in(Encoding encoding, const Call& dry_run, Problem problem, const Tensors& tensors) {
  problem.encoding = encoding;
  return make_params(dry_run, problem, {tensors.inputs, tensors.outputs});
}

}  // namespace

void prepare_e4m3(const Call& call, Problem& problem, Tensors& tensors) {
  Inputs& inputs = tensors.inputs;
  inputs.k = as_pairs(call, inputs.k);
  inputs.v = as_pairs(call, inputs.v);
  if (problem.encoding == Encoding::kE4m3Cache) return;

  const Call dry_run = Call::dry_run(call.target);
  const Params with_wide_queries = params_in(Encoding::kE4m3Cache, dry_run, problem, tensors);
  const bool multiplies_bytes =
      !find_decoding_kernel(dry_run, with_wide_queries) &&
      find_kernel(dry_run, params_in(Encoding::kE4m3, dry_run, problem, tensors), Pass::kForward);
  inputs.q =
      multiplies_bytes ? as_pairs(call, inputs.q) : widen_e4m3(call, inputs.q, problem.dtype);
  if (!multiplies_bytes) problem.encoding = Encoding::kE4m3Cache;
}

void prepare_int8(const Call& call, Problem& problem, Tensors& tensors) {
  const Call dry_run = Call::dry_run(call.target);
  const Params params = params_in(Encoding::kInt8, dry_run, problem, tensors);
  const Kernel* kernel = find_kernel(dry_run, params, Pass::kForward);
  if (!kernel) return;
  const bool is_forward = !tensors.dout;
  quantize(call, problem, tensors.inputs, kernel->columns, is_forward);
  if (is_forward) problem.encoding = Encoding::kInt8;
}

}  // namespace te_attn::flash
