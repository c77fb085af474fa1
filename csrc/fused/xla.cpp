// cuDNN's graphs, as XLA runs them: one graph and no guard. Each array is named by its role.
#include <dlfcn.h>

#include <future>
#include <mutex>

#include "bindings/parts.h"
#include "bindings/xla_gpu.h"
#include "bindings/xla_pass.h"
#include "fused/plan.h"

namespace te_attn::fused {
namespace {

constexpr uintptr_t kAlignment = 16;  // bytes

std::vector<Operand> read_operands(const xla::Description& source) {
  std::vector<Operand> operands;
  for (const std::string& role : source.words("arrays")) {
    operands.push_back({role, source.text(role + ".dtype"), source.integers(role + ".sizes"),
                        source.integers(role + ".strides")});
  }
  return operands;
}

Options read_dense_options(const xla::Description& source) {
  Options options;
  options.scale = source.real("scale");
  options.softcap = source.real("softcap");
  options.window_left = source.count("window_left");
  options.window_right = source.count("window_right");
  options.bottom_right = source.flag("bottom_right");
  options.custom_scores = source.flag("custom_scores");
  options.deterministic = source.flag("deterministic");
  return options;
}

class XlaPass final : public xla::Pass {
 public:
  explicit XlaPass(const xla::Description& description)
      : operands_(read_operands(description)),
        options_(read_dense_options(description)),
        gpu_(description) {}

  // On a thread of its own, which leaves the caller's current device as it is.
  size_t prepare(const xla::Arrays&, int device) override {
    const pybind11::gil_scoped_release unlocked;
    const auto build = [&] {
      check_cuda(cudaSetDevice(device), "select the device");
      return plan_for(device).workspace_bytes();
    };
    return std::async(std::launch::async, build).get();
  }

  void run(const xla::Arrays& arrays, xla::Workspace workspace, void* stream) override {
    std::vector<uintptr_t> pointers;
    for (const xla::Array& array : arrays) {
      pointers.push_back(reinterpret_cast<uintptr_t>(array.tensor.data));
      if (pointers.back() % kAlignment) {
        throw std::invalid_argument("cuDNN needs " + std::string(array.name) + " to be aligned");
      }
    }
    const Plan& plan = plan_for(gpu_.current_device());
    plan.run(pointers, workspace.require(plan.workspace_bytes()),
             static_cast<cudaStream_t>(stream));
  }

 private:
  const Plan& plan_for(int current_device) {
    const std::lock_guard lock(mutex_);
    return plans_.try_emplace(current_device, operands_, options_).first->second;
  }

  const std::vector<Operand> operands_;
  const Options options_;
  const xla::PlannedGpu gpu_;
  std::mutex mutex_;
  std::map<int, Plan> plans_;
};

// Of the copy that the framework has loaded, which the name finds; 0 if there is none.
size_t cudnn_version() {
  void* const library = dlopen("libcudnn.so.9", RTLD_NOW);
  void* const function = library ? dlsym(library, "cudnnGetVersion") : nullptr;
  return function ? reinterpret_cast<size_t (*)()>(function)() : 0;
}

const xla::RegisterBackend<XlaPass> kBackend("fused");
const bindings::RegisterPart kPart("cudnn", [](pybind11::module_& module) {
  module.def("version", cudnn_version);
});

}  // namespace
}  // namespace te_attn::fused
