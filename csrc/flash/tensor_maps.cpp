#include "flash/sm90/tensor_maps.h"

#include <array>
#include <cstdlib>

#include "flash/driver.h"
#include "flash/kernel.h"
#include "flash/tile/operand_pair.cuh"

namespace te_attn::flash::sm90 {
namespace {

constexpr int kElementBytes = 2;
constexpr uint32_t kBoxColumns = 64, kHeldBoxRows = 64;
constexpr uint64_t kWrapStride = uint64_t{1} << 34, kLongAxis = 0x7FFF0000;

template <size_t kRank>
CUtensorMap encode(void* data, const std::array<uint64_t, kRank>& sizes,
                   const std::array<uint64_t, kRank - 1>& byte_strides, uint32_t box_rows) {
  static const auto encode_tiled =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const uint32_t box[] = {kBoxColumns, box_rows, 1, 1, 1}, unit_steps[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode_tiled(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, data, sizes.data(), byte_strides.data(), box,
      unit_steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("te_attn could not describe a tensor to TMA: driver error " +
                             std::to_string(status));
  }
  return map;
}

uint64_t byte_stride(const Tensor& tensor, int axis) { return tensor.stride[axis] * kElementBytes; }

CUtensorMap map_rows(const Tensor& tensor, uint32_t box_rows) {
  const uint64_t width = tensor.size[3], row = byte_stride(tensor, 1);
  return encode<5>(tensor.data, {width, kMappedRows, kLongAxis, kLongAxis, kLongAxis},
                   {row, row, kOffsetElements * kElementBytes, kWrapStride - row}, box_rows);
}

// Of a query, a head and a batch entry. TMA takes a float32 as two 16-bit elements.
std::array<uint64_t, 3> bias_byte_strides(const Params& params) {
  const auto of = [&](int axis) {
    return byte_stride(params.inputs.bias, axis) * params.bias_words();
  };
  return {of(2), of(1), of(0)};
}

CUtensorMap map_bias(const Params& params, uint32_t box_rows) {
  const Tensor& bias = params.inputs.bias;
  const bool repeats = params.has_bias_by_key();
  const auto size = [&](int axis) { return static_cast<uint64_t>(bias.size[axis]); };
  const uint64_t columns = size(3) * params.bias_words();
  return encode<4>(bias.data, {columns, repeats ? kLongAxis : size(2), size(1), size(0)},
                   bias_byte_strides(params), repeats ? kRepeatedBiasRows : box_rows);
}

bool fits_coordinates(const Tensor& tensor) {
  const uint64_t last_offset =
      (tensor.size[0] - 1) * tensor.stride[0] + (tensor.size[2] - 1) * tensor.stride[2];
  return last_offset / kOffsetElements < kLongAxis && byte_stride(tensor, 1) < kWrapStride;
}

}  // namespace

bool can_map(const Params& params) {
  const auto all_fit = [](const auto&... tensors) { return (fits_coordinates(tensors) && ...); };
  const Inputs& inputs = params.inputs;
  const Gradients& gradients = params.gradients;
  return all_fit(inputs.q, inputs.k, inputs.v, params.outputs.out, params.outputs.out_residual,
                 params.dout, gradients.dq, gradients.dk, gradients.dv);
}

bool can_map_bias(const Params& params) {
  const Tensor& bias = params.inputs.bias;
  const auto [row, head, entry] = bias_byte_strides(params);
  const uint64_t address_bits = reinterpret_cast<uintptr_t>(bias.data) | row | head | entry;
  return bias && bias.stride[3] == 1 && address_bits % 16 == 0;
}

TensorMaps encode_tensor_maps(const Params& params, const Kernel& kernel) {
  const Inputs& inputs = params.inputs;
  const bool transposed = rows_are_keys(kernel.pass);
  TensorMaps maps;
  maps.held_first = map_rows(transposed ? inputs.k : inputs.q, kHeldBoxRows);
  if (!is_forward(kernel.pass)) {
    maps.held_second = map_rows(transposed ? inputs.v : params.dout, kHeldBoxRows);
  }
  const int streamed_rows = inputs.page_table ? params.page_box_rows : kernel.columns;
  maps.first = map_rows(transposed ? inputs.q : inputs.k, streamed_rows);
  maps.second = map_rows(transposed ? params.dout : inputs.v, streamed_rows);
  if (kernel.pass == Pass::kDq) {
    const Outputs& outputs = params.outputs;
    maps.out = map_rows(outputs.out, streamed_rows);
    if (outputs.out_residual) maps.out_residual = map_rows(outputs.out_residual, streamed_rows);
  }
  if (kernel.stores_by_tma) {
    const OperandPair results = result_pair(params, kernel.pass);
    maps.first_result = map_rows(results.first, kHeldBoxRows);
    if (makes_dv(kernel.pass)) {
      maps.second_result = map_rows(results.second, kHeldBoxRows);
    }
  }
  if (params.stages_bias) maps.bias = map_bias(params, transposed ? kernel.columns : kernel.rows);
  return maps;
}

}  // namespace te_attn::flash::sm90
