// The forward tiles of the sm80 family, each list from the largest shared memory down to 99 KB.
#include "flash/sm80/forward.cuh"

namespace te_attn::flash::sm80 {
namespace {

template <typename Features, Pass kPass, int kWarps, int kStrips, int kColumns, int kBlocksPerSm>
void add(Suits suits = Suits::kAny) {
  using Shape = Config<BuiltHeads, Features, kPass, kWarps, kStrips, kColumns, kBlocksPerSm>;
  add_to_catalogue<Shape, ForwardStorage<Shape>>(Family::kSm80, forward_kernel<Shape>, suits);
}

template <int kHead>
bool add_all() {
  constexpr Pass kForward = Pass::kForward;
  // Two strips per warp halve the loads of K and V, where the registers allow it.
  if constexpr (kHead == 64) {
    add<Plain, kForward, 4, 2, 128, 2>();
    add<General, kForward, 4, 1, 64, 3>();
  } else if constexpr (kHead == 128) {
    add<Plain, kForward, 4, 2, 64, 2>();
    add<General, kForward, 4, 1, 64, 2>();
  } else {
    add<Plain, kForward, 4, 1, 64, 2>();
    add<General, kForward, 4, 1, 64, 2>();
  }
  // Decoding is bound by memory, which a long cache reads best in large pieces.
  if constexpr (kHead <= 128) add<Plain, Pass::kDecode, 1, 1, 128, 3>(Suits::kLongRows);
  add<General, Pass::kDecode, 1, 1, 32, 8>();
  return true;
}

const bool added = add_all<BuiltHeads::kHeadQk>();

}  // namespace
}  // namespace te_attn::flash::sm80
