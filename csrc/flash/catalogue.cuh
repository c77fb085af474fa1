// How a *_kernels.cu file lists its kernels.
#pragma once

#include "flash/kernel.h"
#include "flash/tile/config.cuh"

namespace te_attn::flash {

// Whether a kernel is compiled with the extension. NVRTC compiles any other when it is first used.
// The commonest are built, and a General one behind each of the rest.
template <typename Config>
constexpr bool kIsBuilt =
#ifdef TE_ATTN_BUILD_NO_KERNELS
    false;
#else
    Config::kServed == General::kServed ||
    (Config::kServed == Plain::kServed && (Config::kHeadQk == 64 || Config::kHeadQk == 128));
#endif

template <typename Element>
constexpr DType kDType = std::is_same_v<Element, __half>          ? DType::kFloat16
                         : std::is_same_v<Element, __nv_bfloat16> ? DType::kBFloat16
                                                                  : DType::kFloat32;

// This instantiates no kernel. The caller does that, with CatalogueEntry::build, if kIsBuilt.
template <typename Config, typename Storage>
CatalogueEntry& add_to_catalogue(Family family, KernelTemplate source, Lengths lengths,
                                 float pace = 1) {
  return catalogue().emplace_back(Kernel{source,
                                         &typeid(Config),
                                         &typeid(Storage),
                                         family,
                                         Config::kPass,
                                         Config::kRequired,
                                         Config::kServed,
                                         kDType<typename Config::Element>,
                                         Config::kEncoding,
                                         Config::kHeadQk,
                                         Config::kHeadV,
                                         Config::kRows,
                                         Config::kColumns,
                                         Config::kThreads,
                                         sizeof(Storage),
                                         Config::kBiasStages,
                                         Config::kResidentBlocks,
                                         Config::kStoresByTma,
                                         Config::kFoldsStatistics,
                                         Config::kJoinsParts,
                                         Config::kMayBePrecise,
                                         lengths,
                                         pace});
}

#ifdef TE_ATTN_ELEMENT
// The build compiles each *_kernels.cu once for every element type and pair of head sizes.
using BuiltHeads = Heads<TE_ATTN_ELEMENT, TE_ATTN_HEAD_QK, TE_ATTN_HEAD_V>;
#endif

}  // namespace te_attn::flash
