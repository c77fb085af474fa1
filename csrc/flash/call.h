// One forward or backward call, as the host sees it.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "common/cuda_check.h"
#include "flash/kernel.h"

namespace te_attn::flash {

// The device, and the choices that Python has made for it.
struct Target {
  int device = 0;
  int multiprocessors = 0;
  int shared_limit = 0;    // bytes per block
  bool is_hopper = false;  // and the build has code for it
  Family family = Family::kSm80;
  bool long_rows = false;
  bool one_pass = false;  // the backward, if there is such a kernel
};

struct Call {
  Target target;
  cudaStream_t stream;
  std::function<void*(size_t bytes)> allocate_bytes;  // scratch that lives as long as the call

  template <typename T>
  T* allocate(size_t count) const {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

  template <typename... Arguments>
  void launch(const void* kernel, int64_t blocks, int threads, int shared_bytes,
              const Arguments&... arguments) const {
    if (blocks > INT32_MAX) throw std::length_error("te_attn: the problem has too many tiles");
    // Every kernel begins with wait_for_previous_kernel(), so on Hopper it may be started early.
    cudaLaunchAttribute early_start{};
    early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early_start.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), static_cast<size_t>(shared_bytes),
                                    stream,       &early_start,  target.is_hopper ? 1u : 0u};
    const void* pointers[] = {&arguments...};
    check_cuda(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(pointers)),
               "launch a flash kernel");
  }
};

}  // namespace te_attn::flash
