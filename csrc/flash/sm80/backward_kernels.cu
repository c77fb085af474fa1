// The backward tiles of the sm80 family, each list from the largest shared memory down to 99 KB.
#include "flash/catalogue.cuh"
#include "flash/sm80/backward.cuh"
#include "flash/sm80/bias_gradient.cuh"

namespace te_attn::flash::sm80 {
namespace {

template <typename Features, Pass kPass, int kWarps, int kStrips, int kColumns,
          int kBlocksPerSm = 1, Lengths kLengths = Lengths::kAny>
void add() {
  using Shape = Config<BuiltHeads, Features, kPass, kWarps, kStrips, kColumns, kBlocksPerSm>;
  if constexpr (kPass == Pass::kDbias) {
    CatalogueEntry& entry = add_to_catalogue<Shape, BiasGradientStorage<Shape>>(
        Family::kSm80, {"flash/sm80/bias_gradient.cuh", "sm80::bias_gradient_kernel"}, kLengths);
    if constexpr (kIsBuilt<Shape> && kLengths != Lengths::kShort)
      entry.build(bias_gradient_kernel<Shape>);
  } else {
    CatalogueEntry& entry = add_to_catalogue<Shape, BackwardStorage<Shape>>(
        Family::kSm80, {"flash/sm80/backward.cuh", "sm80::backward_kernel"}, kLengths);
    if constexpr (kIsBuilt<Shape> && kLengths != Lengths::kShort)
      entry.build(backward_kernel<Shape>);
  }
}

// A warp for every 16 keys.
template <int kHead, typename Features, int kKeys>
void add_whole() {
  constexpr int kWarps = kKeys / 16, kWarpsPerSm = kHead <= 64 ? 12 : 8;
  constexpr int kQueries = kHead == 32 ? kKeys : smaller(kKeys, 32);
  add<Features, Pass::kWholeBackward, kWarps, 1, kQueries, kWarpsPerSm / kWarps, Lengths::kShort>();
}

template <int kHead, typename... Variants>
void add_each_whole() {
  (add_whole<kHead, Variants, 16>(), ...);
  (add_whole<kHead, Variants, 32>(), ...);
  (add_whole<kHead, Variants, 64>(), ...);
}

template <int kHead>
bool add_all() {
  if constexpr (kHead <= 128) {
    add_each_whole<kHead, Plain, With<kBias>, Masked, With<kSoftcap>, With<kAlibi>, With<kDropout>,
                   With<kBias, kDropout>>();
    constexpr int kBlocksPerSm = kHead == 32 ? 3 : kHead == 64 ? 2 : 1;
    add<With<kBias>, Pass::kDbias, 2, 1, 32, 2 * kBlocksPerSm, Lengths::kShort>();
    add<With<kBias>, Pass::kDbias, 4, 1, 64, kBlocksPerSm, Lengths::kShort>();
  }
  if constexpr (kHead == 64 || kHead == 128) {
    add_whole<kHead, General, 16>();
    add_whole<kHead, General, 64>();
  }

  if constexpr (kHead == 64) {
    add<Plain, Pass::kDqDkDv, 4, 2, 32, 2>();
    add<Plain, Pass::kDq, 4, 2, 64, 2>();
    add<Plain, Pass::kDkDv, 4, 2, 32, 2>();
    add<General, Pass::kDq, 4, 1, 64, 2>();
    add<General, Pass::kDkDv, 4, 1, 64, 2>();
    add<With<kBias>, Pass::kDbias, 4, 1, 128, 2>();
    add<General, Pass::kDbias, 4, 1, 64, 2>();
  } else if constexpr (kHead == 128) {
    add<Plain, Pass::kDqDkDv, 8, 1, 64>();
    add<Plain, Pass::kDq, 4, 1, 64, 2>();
    add<Plain, Pass::kDkDv, 4, 1, 32, 2>();
    add<General, Pass::kDq, 4, 1, 32, 2>();
    add<General, Pass::kDkDv, 4, 1, 32, 2>();
    add<General, Pass::kDbias, 8, 1, 64>();
    add<General, Pass::kDbias, 4, 1, 32>();
  } else if constexpr (kHead == 192) {
    add<Plain, Pass::kDq, 4, 1, 32, 2>();
    add<Plain, Pass::kDkDv, 4, 1, 32, 2>();
    add<General, Pass::kDq, 4, 1, 32, 2>();
    add<General, Pass::kDkDv, 4, 1, 16, 2>();
    add<General, Pass::kDbias, 2, 1, 32>();
  } else if constexpr (kHead == 256) {
    // dk and dv do not fit the registers together.
    add<Plain, Pass::kDqDk, 8, 1, 32>();
    add<Plain, Pass::kDq, 8, 1, 32>();
    add<Plain, Pass::kDk, 8, 1, 32>();
    add<Plain, Pass::kDv, 8, 1, 64>();
    add<General, Pass::kDq, 4, 1, 16>();
    add<General, Pass::kDk, 4, 1, 16>();
    add<General, Pass::kDv, 4, 1, 16>();
    add<General, Pass::kDbias, 4, 1, 32>();
    add<General, Pass::kDbias, 1, 1, 32>();
  }
  return true;
}

const bool added = add_all<BuiltHeads::kHeadQk>();

}  // namespace
}  // namespace te_attn::flash::sm80
