// The tiles of the forward over an e4m3 cache. NVRTC compiles each when it is first used.
#include "flash/catalogue.cuh"
#include "flash/sm80/e4m3_forward.cuh"

namespace te_attn::flash::sm80 {
namespace {

template <typename HeadSizes, Pass kPass, int kWarps, int kColumns, int kBlocksPerSm>
void add() {
  using Shape = E4m3Config<HeadSizes, kPass, kWarps, kColumns, kBlocksPerSm>;
  add_to_catalogue<Shape, E4m3Storage<Shape>>(
      Family::kSm80, {"flash/sm80/e4m3_forward.cuh", "sm80::e4m3_forward_kernel"}, Lengths::kAny);
}

// Widening takes instructions, so decoding wants many warps with small tiles.
template <typename Element>
bool add_all() {
  add<Heads<Element, 64, 64>, Pass::kDecode, 1, 64, 12>();
  add<Heads<Element, 128, 128>, Pass::kDecode, 1, 64, 8>();
  add<Heads<Element, 256, 256>, Pass::kDecode, 1, 32, 8>();
  add<Heads<Element, 576, 256>, Pass::kDecode, 1, 32, 4>();
  add<Heads<Element, 64, 64>, Pass::kForward, 4, 64, 3>();
  add<Heads<Element, 128, 128>, Pass::kForward, 4, 64, 2>();
  add<Heads<Element, 256, 256>, Pass::kForward, 4, 32, 2>();
  add<Heads<Element, 576, 256>, Pass::kForward, 2, 32, 1>();
  return true;
}

const bool added = add_all<__half>() && add_all<__nv_bfloat16>();

}  // namespace
}  // namespace te_attn::flash::sm80
