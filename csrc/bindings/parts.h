// Each part of the extension adds its own submodule, so the build chooses parts by linking them.
#pragma once

#include <vector>

#include "bindings/casters.h"

namespace te_attn::bindings {

struct Part {
  const char* name;
  void (*bind)(py::module_& submodule);
};

inline std::vector<Part>& parts() {
  static std::vector<Part> linked;
  return linked;
}

struct RegisterPart {
  RegisterPart(const char* name, void (*bind)(py::module_&)) { parts().push_back({name, bind}); }
};

}  // namespace te_attn::bindings
