#include "flash/run_time.h"

#include <cxxabi.h>

#include <algorithm>
#include <memory>
#include <set>

#include "common/cuda_check.h"
#include "flash/dispatch.h"
#include "flash/score_function.h"

namespace te_attn::flash {
namespace {

std::string name_of(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), std::free);
  return name.get();
}

// Loading code is no work for a stream, so it may go on while one is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

const void* load_cubin(const std::string& cubin, const std::string& symbol) {
  cudaLibrary_t library;
  cudaKernel_t kernel;
  check_cuda(cudaLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
             "load a kernel that NVRTC compiled");
  check_cuda(cudaLibraryGetKernel(&kernel, library, symbol.c_str()), "find a compiled kernel");
  return kernel;
}

}  // namespace

RunTimeKernels* RunTimeKernels::named(const std::string& name) {
  static std::mutex mutex;
  static auto& sets = *new std::map<std::string, RunTimeKernels>;
  const std::lock_guard lock(mutex);
  return name.empty() ? nullptr : &sets.try_emplace(name, name).first->second;
}

std::vector<KernelInstance> RunTimeKernels::missing(const std::vector<KernelInstance>& instances) {
  const std::lock_guard lock(mutex_);
  std::set<KernelInstance> absent;
  for (const KernelInstance& instance : instances) {
    if (!images_.count(instance)) absent.insert(instance);
  }
  return {absent.begin(), absent.end()};
}

void RunTimeKernels::add(KernelInstance instance, std::string symbol, std::string cubin) {
  const std::lock_guard lock(mutex_);
  images_.try_emplace(instance, Image{std::move(symbol), std::move(cubin)});
}

const void* RunTimeKernels::load(KernelInstance instance, int device) {
  const std::lock_guard lock(mutex_);
  const auto found = images_.find(instance);
  if (found == images_.end()) {
    throw NotCompiled("te_attn needs a kernel that this process has not compiled");
  }
  Image& image = found->second;
  std::vector<int>& devices = image.configured_devices;
  if (std::find(devices.begin(), devices.end(), device) != devices.end()) return image.function;

  const RelaxedCapture relaxed;
  if (!image.function) image.function = load_cubin(image.cubin, image.symbol);
  allow_shared_memory(image.function, launched_shared_bytes(*instance.kernel));
  devices.push_back(device);
  return image.function;
}

std::pair<std::string, std::string> source_of(KernelInstance instance) {
  const Kernel& kernel = *instance.kernel;
  const auto same_size = [](const std::string& type, size_t bytes) {
    return "static_assert(sizeof(" + type + ") == " + std::to_string(bytes) + ");\n";
  };
  std::string config = name_of(*kernel.config);
  if (instance.precision == Precision::kPrecise) {
    config = "te_attn::flash::Precise<" + config + ">";
  } else if (instance.precision == Precision::kInvariantPrecise) {
    config = "te_attn::flash::InvariantPrecise<" + config + ">";
  }
  if (instance.is_scored) {
    config = "te_attn::flash::Scored<" + config + ", te_attn::flash::TracedFunction, " +
             std::to_string(instance.features) + ", " + std::to_string(instance.trained_slots) +
             ">";
  }
  return {"#include \"" + std::string(kernel.source.header) + "\"\n" +
              same_size("te_attn::flash::Params",
                        instance.is_scored ? sizeof(ScoredParams) : sizeof(Params)) +
              same_size(name_of(*kernel.storage), kernel.shared_bytes),
          "te_attn::flash::" + std::string(kernel.source.name) + "<" + config + ">"};
}

std::map<std::string, std::string> kernel_headers() {
  return {
#include "kernel_headers.inc"
  };
}

}  // namespace te_attn::flash
