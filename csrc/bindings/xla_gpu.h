// The kind of GPU that a pass was planned for.
#pragma once

#include "bindings/xla_description.h"
#include "common/cuda_check.h"

namespace te_attn::xla {

class PlannedGpu {
 public:
  explicit PlannedGpu(const Description& description)
      : arch_(description.count("arch")), multiprocessors_(description.count("multiprocessors")) {}

  // The device that XLA has made current. Throws if it is of another kind.
  int current_device() const {
    int device;
    check_cuda(cudaGetDevice(&device), "find the current device");
    const auto read = [&](cudaDeviceAttr attribute) {
      int value;
      check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "describe the device");
      return value;
    };
    const int arch =
        10 * read(cudaDevAttrComputeCapabilityMajor) + read(cudaDevAttrComputeCapabilityMinor);
    const int multiprocessors = read(cudaDevAttrMultiProcessorCount);
    if (arch == arch_ && multiprocessors == multiprocessors_) return device;
    throw std::invalid_argument("this program was lowered for " + name(arch_, multiprocessors_) +
                                ", and is run on " + name(arch, multiprocessors) +
                                "; lower it again here");
  }

 private:
  static std::string name(int arch, int multiprocessors) {
    return "an sm" + std::to_string(arch) + " GPU with " + std::to_string(multiprocessors) +
           " multiprocessors";
  }

  int arch_, multiprocessors_;
};

}  // namespace te_attn::xla
