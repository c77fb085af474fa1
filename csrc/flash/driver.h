// CUDA's driver, reached through the runtime so that the extension loads on a machine with none.
#pragma once

#include <cudaTypedefs.h>

#include "common/cuda_check.h"

namespace te_attn::flash {

template <typename Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr),
             "find a function of the driver");
  return reinterpret_cast<Function>(function);
}

// A new thread has no context until it asks for one, and encoding a tensor map does not ask. A
// context that is current stays so: it may be a green one, which cudaSetDevice would replace.
inline void ensure_context(int device) {
  static const auto get_current = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext current = nullptr;
  get_current(&current);
  if (!current) check_cuda(cudaSetDevice(device), "select the device");
}

}  // namespace te_attn::flash
