#include "flash/dispatch.h"

#include <map>
#include <tuple>
#include <vector>

#include "flash/sm90/tensor_maps.h"

namespace te_attn::flash {
namespace {

Family family_for(const Call& call, const Params& params, Pass pass) {
  const bool is_matrix = params.gradients.dbias.size[2] > 1;
  if (pass == Pass::kDbias && !(is_matrix && sm90::can_map_bias(params))) return Family::kSm80;
  const bool has_sm90_kernel = pass != Pass::kDecode && !params.inputs.page_table;
  return has_sm90_kernel && sm90::can_map(params) ? call.target.family : Family::kSm80;
}

// The head size of q in the smallest kernels that hold the problem's.
int head_class(const Problem& problem) {
  const int widest = larger(problem.head_qk, problem.head_v);
  return widest <= 64                             ? 64
         : widest <= 128                          ? 128
         : widest <= 192 && problem.head_v <= 128 ? 192
                                                  : 256;
}

// The kernels for one job, in the catalogue's order. Searching all of it would take microseconds.
const std::vector<CatalogueEntry*>& candidates(Pass pass, Family family, DType dtype, int head) {
  using Index = std::map<std::tuple<Pass, Family, DType, int>, std::vector<CatalogueEntry*>>;
  static const Index::mapped_type none;
  static const Index index = [] {
    Index index;
    for (CatalogueEntry& kernel : catalogue()) {
      index[{kernel.pass, kernel.family, kernel.dtype, kernel.head_qk}].push_back(&kernel);
    }
    return index;
  }();
  const auto found = index.find({pass, family, dtype, head});
  return found == index.end() ? none : found->second;
}

void allow_shared_memory(CatalogueEntry& kernel, int device) {
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (kernel.configured_devices & bit) return;
  check_cuda(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  kernel.shared_bytes),
             "give a flash kernel its shared memory");
  kernel.configured_devices |= bit;
}

}  // namespace

CatalogueEntry* find_kernel(const Call& call, const Params& params, Pass pass) {
  const Family family = family_for(call, params, pass);
  const int head = head_class(params.problem);
  unsigned features = params.features;
  const bool is_usual_bias = params.bias_words() == 1 && sm90::can_map_bias(params);
  if (family == Family::kSm90 && params.inputs.bias && !is_usual_bias) {
    features |= kOddities;
  }
  for (CatalogueEntry* kernel : candidates(pass, family, params.problem.dtype, head)) {
    if (kernel->serves(features) && (kernel->suits == Suits::kAny || call.target.long_rows) &&
        kernel->shared_bytes <= call.target.shared_limit) {
      return kernel;
    }
  }
  return nullptr;
}

CatalogueEntry& require_kernel(const Call& call, const Params& params, Pass pass) {
  if (CatalogueEntry* kernel = find_kernel(call, params, pass)) return *kernel;
  throw std::logic_error("te_attn has no flash kernel for this problem on this device");
}

void launch_kernel(const Call& call, Params& params, CatalogueEntry& kernel, int64_t works) {
  allow_shared_memory(kernel, call.target.device);
  if (kernel.family == Family::kSm80) {
    call.launch(kernel.function, works, kernel.threads, kernel.shared_bytes, params);
    return;
  }
  params.stages_bias = kernel.bias_stages >= params.bias_words() && sm90::can_map_bias(params);
  call.launch(kernel.function, smaller<int64_t>(works, call.target.multiprocessors), kernel.threads,
              kernel.shared_bytes, params, sm90::encode_tensor_maps(params, kernel));
}

}  // namespace te_attn::flash
