// Turns a CUDA error into an exception.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace te_attn {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next, unrelated check does not report it again
  throw std::runtime_error(std::string("te_attn could not ") + action + ": " +
                           cudaGetErrorString(status));
}

}  // namespace te_attn
