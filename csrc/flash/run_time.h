// Kernels that NVRTC compiles when they are first used. te_attn/_core/nvrtc does the compiling.
#pragma once

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "flash/call.h"

namespace te_attn::flash {

struct NotCompiled : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Those for one architecture, and one score function or none. They last as long as the process,
// since a CUDA graph may hold them.
class RunTimeKernels {
 public:
  // The one set of this name, or null for an empty name.
  static RunTimeKernels* named(const std::string& name);

  explicit RunTimeKernels(std::string name) : name(std::move(name)) {}

  std::vector<KernelInstance> missing(const std::vector<KernelInstance>& instances);
  void add(KernelInstance instance, std::string symbol, std::string cubin);
  // What Call::launch takes. Throws NotCompiled.
  const void* load(KernelInstance instance, int device);

  const std::string name;

 private:
  struct Image {
    std::string symbol, cubin;
    const void* function = nullptr;
    std::vector<int> configured_devices;
  };

  std::mutex mutex_;
  std::map<KernelInstance, Image> images_;
};

// A program's text, and the expression that names the kernel in it.
std::pair<std::string, std::string> source_of(KernelInstance instance);

// The text of each header that such a program may include, as it was when the extension was built.
std::map<std::string, std::string> kernel_headers();

}  // namespace te_attn::flash
