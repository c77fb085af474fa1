#include "flash/cpu/tile_math.h"

#include <stdexcept>

namespace te_attn::flash_cpu {
namespace {

struct InstructionSet {
  const char* name;
  const TileMath* math;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (avx2 && avx512) found.push_back({"avx512", &kAvx512Math});
  if (avx2) found.push_back({"avx2", &kAvx2Math});
#endif
  found.push_back({"portable", &kPortableMath});
  return found;
}

const std::vector<InstructionSet>& supported() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.emplace_back(set.name);
  return names;
}

const TileMath& tile_math(const std::string& instruction_set) {
  for (const InstructionSet& set : supported()) {
    if (instruction_set == set.name) return *set.math;
  }
  throw std::invalid_argument("this processor does not run the instruction set " + instruction_set);
}

}  // namespace te_attn::flash_cpu
