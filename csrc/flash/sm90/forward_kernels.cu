// The forward tiles of the sm90 family.
#include "flash/sm90/config.cuh"
#include "flash/sm90/forward.cuh"

namespace te_attn::flash::sm90 {
namespace {

template <typename Features, int kGroups, int kColumns, typename Buffers>
void add(Suits suits = Suits::kAny) {
  using Shape = Config<BuiltHeads, Features, Pass::kForward, kGroups, kColumns, Buffers>;
  add_to_catalogue<Shape, Storage<Shape>>(Family::kSm90,
                                          attention_kernel<Shape, ForwardConsumer<Shape>>, suits);
}

template <int kColumns, typename Buffers, typename... Variants>
void add_each() {
  (add<Variants, 2, kColumns, Buffers>(), ...);
}

template <typename Buffers, typename... Variants>
void add_tall() {
  (add<Variants, 3, 128, Buffers>(Suits::kLongRows), ...);
}

template <int kHead>
bool add_all() {
  if constexpr (kHead == 64) {
    // The softmax sets the pace at this size, and a third group keeps it going.
    add_tall<Stages<3, 4, 4>, Plain, Only<kSoftcap>, Only<kAlibi>, Only<kDropout>>();
    add_tall<Stages<2, 2, 2, 2>, Only<kBias>>();
    add_each<128, Stages<3, 4, 4>, Plain, Only<kDropout>>();
    add_tall<Stages<3, 4, 4>, Masked>();
    add_each<128, Stages<3, 4, 4>, Masked, With<kSoftcap>, With<kAlibi>, With<kDropout>>();
    add_each<128, Stages<2, 3, 3, 3>, Only<kBias, kDropout>, With<kBias>, With<kBias, kDropout>,
             General>();
  } else if constexpr (kHead == 128) {
    add_each<128, Stages<3, 2, 2>, Plain, Only<kAlibi>, Only<kDropout>>();
    add_each<128, Stages<3, 2, 2>, Masked, With<kSoftcap>, With<kAlibi>, With<kDropout>>();
    add_each<128, Stages<1, 2, 2, 2>, With<kBias>, General>();
  } else if constexpr (kHead == 192) {
    add_each<128, Stages<1, 2, 2>, Plain, Masked>();
    add_each<64, Stages<1, 3, 3, 2>, General>();
  } else {
    add_each<64, Stages<1, 3, 2>, Plain, With<kSoftcap>>();
    add_each<64, Stages<1, 2, 2, 2>, General>();
  }
  return true;
}

const bool added = add_all<BuiltHeads::kHeadQk>();

}  // namespace
}  // namespace te_attn::flash::sm90
