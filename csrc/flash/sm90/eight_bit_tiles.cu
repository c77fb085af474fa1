// The forward tiles that read 8-bit operands. NVRTC compiles each when it is first used.
#include "flash/catalogue.cuh"
#include "flash/sm90/eight_bit_forward.cuh"

namespace te_attn::flash::sm90 {
namespace {

template <Encoding kEncoding, typename HeadSizes, Pass kPass, int kGroups, int kColumns,
          typename Buffers, typename Features>
void add(float pace) {
  using Shape = EightBitConfig<kEncoding, HeadSizes, Features, kPass, kGroups, kColumns, Buffers>;
  add_to_catalogue<Shape, Storage<Shape>>(
      Family::kSm90, {"flash/sm90/eight_bit_forward.cuh", "sm90::forward_kernel"}, Lengths::kAny,
      pace * Shape::kFeaturePace);
}

template <Encoding kEncoding, typename HeadSizes, int kColumns, typename Buffers>
void add_products() {
  add<kEncoding, HeadSizes, Pass::kForward, 2, kColumns, Buffers, Plain>(1.25);
  add<kEncoding, HeadSizes, Pass::kForward, 2, kColumns, Buffers, Only<kSoftcap>>(1);
}

template <typename HeadSizes, int kGroups, int kColumns, typename Buffers>
void add_cache() {
  constexpr Encoding kCache = Encoding::kE4m3Cache;
  add<kCache, HeadSizes, Pass::kForward, kGroups, kColumns, Buffers, Plain>(0.9);
  add<kCache, HeadSizes, Pass::kForward, kGroups, kColumns, Buffers, General>(0.9);
  add<kCache, HeadSizes, Pass::kDecode, kGroups, kColumns, Buffers, Plain>(0.85);
  add<kCache, HeadSizes, Pass::kDecode, kGroups, kColumns, Buffers, General>(0.85);
}

template <typename Element>
bool add_all() {
  add_products<Encoding::kE4m3, Heads<Element, 64, 64>, 128, Stages<3, 4, 4>>();
  add_products<Encoding::kE4m3, Heads<Element, 128, 128>, 128, Stages<2, 3, 3>>();
  add_products<Encoding::kE4m3, Heads<Element, 192, 128>, 128, Stages<1, 2, 3>>();
  add_products<Encoding::kE4m3, Heads<Element, 256, 256>, 64, Stages<2, 2, 2>>();
  add_products<Encoding::kInt8, Heads<Element, 128, 128>, 128, Stages<3, 3, 2>>();
  add_products<Encoding::kInt8, Heads<Element, 192, 128>, 128, Stages<2, 2, 2>>();
  add_products<Encoding::kInt8, Heads<Element, 256, 256>, 64, Stages<2, 2, 2>>();
  add_cache<Heads<Element, 64, 64>, 2, 128, Stages<2, 4, 4>>();
  add_cache<Heads<Element, 128, 128>, 2, 128, Stages<1, 3, 3>>();
  add_cache<Heads<Element, 256, 256>, 2, 64, Stages<1, 3, 2>>();
  add_cache<Heads<Element, 576, 256>, 1, 32, Stages<1, 3, 2>>();
  return true;
}

const bool added = add_all<__half>() && add_all<__nv_bfloat16>();

}  // namespace
}  // namespace te_attn::flash::sm90
