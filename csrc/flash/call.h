// One forward or backward call, as the host sees it.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "common/cuda_check.h"
#include "flash/kernel.h"

namespace te_attn::flash {

class RunTimeKernels;
struct ScoreFunction;

// The device, and the choices that Python has made for it.
struct Target {
  int device = 0;
  int multiprocessors = 0;
  int shared_limit = 0;    // bytes per block
  bool is_hopper = false;  // and the build has code for it
  Family family = Family::kSm80;
  bool long_rows = false;
  bool one_pass = false;  // the backward, if there is such a kernel
  // The blocks that share a tile of keys in the backward. They divide its query heads, and if there
  // are more blocks than heads, each head's queries.
  int key_parts = 1;
  int bias_batches = 1, bias_heads = 1;  // of the parts in which a bias's gradient is summed
  RunTimeKernels* run_time = nullptr;    // null if only built kernels may be used
  std::shared_ptr<const ScoreFunction> score_function = nullptr;
  bool compares_addresses = true;  // of k and v, to find values that lie in the keys
};

// For the current device.
inline void allow_shared_memory(const void* kernel, int bytes) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "give a flash kernel its shared memory");
}

// A call's kernels each need their own, and one launch clears them all.
struct Counters {
  static constexpr int kCount = 4;

  int* values = nullptr;
  int left = 0;
};

// Hands out scratch and launches kernels. A dry run does neither: it only counts the bytes.
class Call {
 public:
  static Call dry_run(const Target& target) { return Call(target, 0, nullptr, true); }
  Call(const Target& target, void* workspace, cudaStream_t stream)
      : Call(target, reinterpret_cast<uintptr_t>(workspace), stream, false) {}

  const Target& target;
  mutable Counters counters;
  std::vector<KernelInstance>* run_time_launches = nullptr;  // if set, a dry run lists them

  bool is_dry_run() const { return is_dry_run_; }

  // The result is aligned, and not null even in a dry run.
  template <typename T>
  T* allocate(size_t count) const {
    const uintptr_t address = round_up(workspace_ + 1, kAlignment) + allocated_;
    allocated_ += round_up(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(address);
  }
  size_t workspace_bytes() const { return allocated_ ? allocated_ + kAlignment : 0; }

  template <typename T>
  T* allocate_zeros(size_t count) const {
    T* zeros = allocate<T>(count);
    if (is_dry_run_) return zeros;
    check_cuda(cudaMemsetAsync(zeros, 0, count * sizeof(T), stream_), "clear flash's scratch");
    return zeros;
  }

  template <typename... Arguments>
  void launch(const void* kernel, int64_t blocks, int threads, int shared_bytes,
              const Arguments&... arguments) const {
    launch_clusters(kernel, blocks, 1, threads, shared_bytes, arguments...);
  }

  // Only Hopper takes a `cluster_size` above 1.
  template <typename... Arguments>
  void launch_clusters(const void* kernel, int64_t blocks, unsigned cluster_size, int threads,
                       int shared_bytes, const Arguments&... arguments) const {
    // Every kernel calls wait_for_previous_kernel(), so on Hopper it may be started early.
    enqueue(kernel, blocks, cluster_size, threads, shared_bytes, target.is_hopper, arguments...);
  }

  // Waits for the previous kernel to end. Started early, a small grid would crowd onto the first
  // multiprocessors to be free, and have only their share of the memory bandwidth.
  template <typename... Arguments>
  void launch_after_previous(const void* kernel, int64_t blocks, int threads,
                             const Arguments&... arguments) const {
    enqueue(kernel, blocks, 1, threads, 0, false, arguments...);
  }

 private:
  static constexpr uintptr_t kAlignment = 256;

  Call(const Target& target, uintptr_t workspace, cudaStream_t stream, bool is_dry_run)
      : target(target), workspace_(workspace), stream_(stream), is_dry_run_(is_dry_run) {}

  template <typename... Arguments>
  void enqueue(const void* kernel, int64_t blocks, unsigned cluster_size, int threads,
               int shared_bytes, bool starts_early, const Arguments&... arguments) const {
    if (blocks > INT32_MAX) throw std::length_error("te_attn: the problem has too many tiles");
    if (is_dry_run_) return;
    cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                        {cudaLaunchAttributeClusterDimension}};
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].val.clusterDim = {cluster_size, 1, 1};
    const unsigned used = starts_early + (cluster_size > 1);
    const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), static_cast<size_t>(shared_bytes),
                                    stream_,      attributes,    used};
    const void* pointers[] = {&arguments...};
    check_cuda(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(pointers)),
               "launch a flash kernel");
  }

  const uintptr_t workspace_;
  const cudaStream_t stream_;
  const bool is_dry_run_;
  mutable size_t allocated_ = 0;
};

}  // namespace te_attn::flash
