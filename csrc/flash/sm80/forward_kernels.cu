// The forward tiles of the sm80 family, each list from the largest shared memory down to 99 KB.
#include "flash/catalogue.cuh"
#include "flash/sm80/decode.cuh"
#include "flash/sm80/forward.cuh"

namespace te_attn::flash::sm80 {
namespace {

template <typename Features, Pass kPass, int kWarps, int kStrips, int kColumns, int kBlocksPerSm,
          Lengths kLengths = Lengths::kAny>
void add() {
  using Shape = Config<BuiltHeads, Features, kPass, kWarps, kStrips, kColumns, kBlocksPerSm>;
  CatalogueEntry& entry = add_to_catalogue<Shape, ForwardStorage<Shape>>(
      Family::kSm80, {"flash/sm80/forward.cuh", "sm80::forward_kernel"}, kLengths);
  if constexpr (kIsBuilt<Shape> && kLengths != Lengths::kShort) entry.build(forward_kernel<Shape>);
}

// Three stages of 32 KB.
template <typename Features>
void add_decoding() {
  using Shape = DecodeConfig<BuiltHeads, Features, 4, 2048 / BuiltHeads::kHeadQk, 3>;
  CatalogueEntry& entry = add_to_catalogue<Shape, DecodeStorage<Shape>>(
      Family::kSm80, {"flash/sm80/decode.cuh", "sm80::decode_kernel"}, Lengths::kAny);
  if constexpr (kIsBuilt<Shape> && !Shape::kGeneral) entry.build(decode_kernel<Shape>);
}

// The tiles that batch invariance needs, where no other kernel has them.
template <typename Features, Pass kPass, int kWarps, int kColumns>
void add_invariant() {
  using Shape = Config<BuiltHeads, Features, kPass, kWarps, 1, kColumns>;
  add_to_catalogue<Shape, ForwardStorage<Shape>>(
      Family::kSm80, {"flash/sm80/forward.cuh", "sm80::forward_kernel"}, Lengths::kAny);
}

template <int kWarpsPerSm, typename... Variants>
void add_short() {
  (add<Variants, Pass::kForward, 2, 1, 32, kWarpsPerSm / 2, Lengths::kShort>(), ...);
  (add<Variants, Pass::kForward, 4, 1, 64, kWarpsPerSm / 4, Lengths::kShort>(), ...);
}

template <int kHead>
bool add_all() {
  constexpr Pass kForward = Pass::kForward;
  if constexpr (kHead <= 128) {
    constexpr int kWarpsPerSm = kHead == 32 ? 24 : kHead == 64 ? 16 : 12;
    using Biased = std::conditional_t<kHead == 32, Only<kBias>, With<kBias>>;
    add_short<kWarpsPerSm, Plain, Biased, Masked, With<kSoftcap>, With<kAlibi>, With<kDropout>,
              With<kBias, kDropout>>();
    add<Plain, Pass::kDecode, 1, 1, 16, kWarpsPerSm, Lengths::kShort>();
    add<Plain, Pass::kDecode, 1, 1, 32, kHead == 128 ? 8 : kWarpsPerSm, Lengths::kShort>();
    add<Plain, Pass::kDecode, 4, 1, 64, kWarpsPerSm / 4, Lengths::kShort>();
  }
  // Two strips per warp halve the loads of K and V, where the registers allow it.
  if constexpr (kHead == 64) {
    add<Plain, kForward, 4, 2, 128, 2>();
    add<General, kForward, 4, 1, 64, 3>();
  } else if constexpr (kHead == 128) {
    add<Plain, kForward, 4, 2, 64, 2>();
    add<General, kForward, 4, 1, 64, 2>();
  } else if constexpr (kHead > 256) {
    add<General, kForward, 4, 1, 32, 1>();
    add<General, kForward, 2, 1, 32, 1>();
  } else if constexpr (kHead > 128) {
    add<Plain, kForward, 4, 1, 64, 2>();
    add<General, kForward, 4, 1, 64, 2>();
  }
  if constexpr (kHead == 128) add_invariant<Plain, kForward, 4, 128>();
  if constexpr (kHead == 64 || kHead == 128) {
    add_invariant<General, kForward, 4, 128>();
    add<Plain, Pass::kDecode, 1, 1, 128, 3, Lengths::kLong>();
    add_decoding<Plain>();
    add_decoding<General>();
  }
  if constexpr (kHead >= 64) add<General, Pass::kDecode, 1, 1, 32, 8>();
  return true;
}

const bool added = add_all<BuiltHeads::kHeadQk>();

}  // namespace
}  // namespace te_attn::flash::sm80
