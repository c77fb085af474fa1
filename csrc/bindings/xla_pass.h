// What a backend gives to be run by XLA. Each adds itself, so the build chooses them by linking.
#pragma once

#include <memory>

#include "bindings/xla_description.h"

namespace te_attn::xla {

// A dense, row-major array. It has the name of an operand, a result or a gradient.
struct Array {
  std::string_view name;
  Tensor tensor;
};
using Arrays = std::vector<Array>;

Tensors as_tensors(const Arrays& arrays);

struct Workspace {
  void* data;
  size_t bytes;

  // Throws if XLA gave less than this.
  void* require(size_t needed) const;
};

// One forward or backward, made from its description.
class Pass {
 public:
  virtual ~Pass() = default;

  // While lowering, with the GIL and with made-up addresses. Returns the workspace's bytes.
  virtual size_t prepare(const Arrays& arrays, int device) = 0;
  // On any of XLA's threads, perhaps several at once, and in a process that may not have prepared
  // it. It must never take the GIL, whose holder may be waiting for the result.
  virtual void run(const Arrays& arrays, Workspace workspace, void* stream) = 0;
};

using MakePass = std::shared_ptr<Pass> (*)(const Description&);

inline std::map<std::string, MakePass>& backends() {
  static std::map<std::string, MakePass> linked;
  return linked;
}

template <typename BackendPass>
struct RegisterBackend {
  explicit RegisterBackend(const char* name) {
    backends()[name] = [](const Description& description) -> std::shared_ptr<Pass> {
      return std::make_shared<BackendPass>(description);
    };
  }
};

}  // namespace te_attn::xla
