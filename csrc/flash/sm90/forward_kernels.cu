// The forward tiles of the sm90 family. Each has its measured pace, for the cost model.
#include "flash/catalogue.cuh"
#include "flash/sm90/forward.cuh"

namespace te_attn::flash::sm90 {
namespace {

template <typename Shape>
void add(float pace) {
  CatalogueEntry& entry = add_to_catalogue<Shape, Storage<Shape>>(
      Family::kSm90, {"flash/sm90/forward.cuh", "sm90::forward_kernel"}, Lengths::kAny,
      pace * Shape::kFeaturePace);
  if constexpr (kIsBuilt<Shape>) entry.build(forward_kernel<Shape>);
}

template <int kGroups, int kColumns, typename Buffers, typename... Variants>
void add_each(float pace = 1) {
  (add<Config<BuiltHeads, Variants, Pass::kForward, kGroups, kColumns, Buffers>>(pace), ...);
}

// With more than about 64 KB in flight for each multiprocessor, memory delivers less.
template <int kGroups, int kColumns, typename Buffers, typename... Variants>
void add_decoding(float pace) {
  (add<Config<BuiltHeads, Variants, Pass::kDecode, kGroups, kColumns, Buffers>>(pace), ...);
}

// Under head size 128 the softmax sets the pace, and more groups keep it going.
template <int kHeadQk, int kHeadV>
bool add_all() {
  using Twice = Resident<2, Stages<3, 3, 3>>;
  if constexpr (kHeadQk == 32) {
    add_each<3, 128, Stages<3, 4, 4>, Plain>(1.05);
    add_each<2, 64, Twice, Plain>(0.95);
    add_each<2, 80, Twice, Plain>(0.95);
  } else if constexpr (kHeadQk == 48) {
    add_each<4, 64, Stages<2, 6, 6>, Plain>();
    add_each<4, 80, Stages<2, 4, 4>, Plain>(1.03);
    add_each<3, 128, Stages<3, 4, 4>, Plain>();
    add_each<2, 64, Twice, Plain>(0.92);
    add_each<1, 128, Resident<2, Stages<3, 2, 3>>, Plain>(0.7);
  } else if constexpr (kHeadQk == 64) {
    add_each<4, 64, Stages<2, 6, 6>, Plain, Masked>(0.96);
    add_each<3, 128, Stages<3, 4, 4>, Plain, Masked, Only<kSoftcap>, Only<kAlibi>,
             Only<kDropout>>();
    add_each<3, 128, Stages<2, 2, 2, 2>, Only<kBias>>();
    add_each<4, 64, Stages<2, 6, 6>, Only<kDropout>>(1.03);
    add_each<4, 64, Stages<2, 3, 3, 3>, Only<kBias, kDropout>>(0.85);
    add_each<2, 128, Stages<3, 4, 4>, Plain, Masked, With<kSoftcap>, With<kAlibi>, With<kDropout>>(
        0.8);
    add_each<2, 128, Stages<3, 4, 4>, Only<kDropout>>(0.85);
    add_each<2, 128, Stages<2, 3, 3, 3>, Only<kBias, kDropout>, With<kBias>,
             With<kBias, kScaledBias>, With<kBias, kDropout>, General>(0.8);
    add_each<2, 128, Stages<2, 2, 2, 4>, WithFloat32Bias>(0.8);
    add_each<3, 64, Stages<3, 4, 4>, Plain>(0.85);
    add_each<2, 48, Twice, Plain>(0.78);
    add_each<1, 128, Resident<2, Stages<3, 2, 3>>, Plain, Only<kAlibi>>(0.7);
    add_decoding<3, 128, Stages<2, 4, 4>, Plain>(0.98);
    add_decoding<2, 128, Stages<2, 4, 4>, Plain>(0.75);
    add_decoding<1, 128, Stages<2, 2, 2>, Plain, General>(0.52);
  } else if constexpr (kHeadQk <= 96) {
    add_each<3, 80, Stages<2, 3, 3>, Plain>();
    add_each<2, 128, Stages<3, 2, 2>, Plain, Only<kAlibi>>(0.94);
    add_each<2, 80, Stages<3, 3, 3>, Plain>(0.84);
    add_each<2, 64, Stages<3, 4, 4>, Plain>(0.83);
    add_each<1, 64, Resident<2, Stages<2, 2, 2>>, Plain, Only<kAlibi>>(0.64);
  } else if constexpr (kHeadQk == 128) {
    add_each<2, 128, Stages<3, 2, 2>, Plain, Only<kAlibi>, Only<kDropout>>();
    add_each<2, 128, Stages<3, 2, 2>, Masked, With<kSoftcap>, With<kAlibi>, With<kDropout>>();
    add_each<2, 128, Stages<1, 2, 2, 2>, With<kBias>, With<kBias, kScaledBias>, General>();
    add_each<2, 64, Stages<2, 3, 3, 4>, WithFloat32Bias>(0.86);
    add_each<3, 64, Stages<2, 3, 3>, Plain>(0.95);
    add_each<2, 80, Stages<3, 3, 3>, Plain>(0.88);
    add_each<2, 64, Stages<3, 4, 4>, Plain>(0.86);
    add_each<1, 64, Resident<2, Stages<2, 2, 2>>, Plain, Only<kAlibi>>(0.67);
    add_each<1, 128, Stages<2, 3, 3>, Plain>(0.7);
    add_decoding<3, 64, Stages<2, 3, 3>, Plain>(1);
    add_decoding<2, 128, Stages<2, 2, 2>, Plain>(0.95);
    add_decoding<1, 64, Stages<2, 2, 2>, Plain>(0.6);
    add_decoding<1, 128, Stages<2, 2, 2>, Plain>(0.5);  // for batch invariance
    add_decoding<1, 128, Stages<2, 2, 2>, General>(0.65);
  } else if constexpr (kHeadV == 128) {
    add_each<2, 128, Stages<1, 2, 2>, Plain, Masked>();
    add_each<2, 64, Stages<2, 3, 3>, Plain>(0.8);  // for batch invariance
    add_each<2, 64, Stages<1, 3, 3, 2>, General>();
  } else if constexpr (kHeadQk <= 192) {
    add_each<2, 96, Stages<1, 2, 2>, Plain>();
    add_each<2, 64, Stages<2, 3, 2>, Plain>(0.9);
  } else if constexpr (kHeadQk == 256) {
    add_each<2, 64, Stages<1, 3, 2>, Plain, With<kSoftcap>>();
    add_each<2, 64, Stages<1, 2, 2, 2>, General>();
    add_decoding<2, 64, Stages<1, 3, 2>, Plain>(0.98);
    add_decoding<1, 64, Stages<1, 3, 3>, Plain, General>(0.65);
  } else if constexpr (kHeadQk == 512) {
    add_each<2, 64, Stages<1, 1, 1>, Plain, General>();
    add_decoding<1, 64, Stages<1, 2, 1>, Plain, General>(0.9);
  } else {
    add_each<1, 32, Stages<1, 3, 2>, Plain, General>();
    add_decoding<1, 32, Stages<1, 3, 2>, Plain, General>(0.95);
  }
  return true;
}

const bool added = add_all<BuiltHeads::kHeadQk, BuiltHeads::kHeadV>();

}  // namespace
}  // namespace te_attn::flash::sm90
