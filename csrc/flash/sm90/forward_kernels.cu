// The forward tiles of the sm90 family.
#include "flash/sm90/config.cuh"
#include "flash/sm90/forward.cuh"

namespace te_attn::flash::sm90 {
namespace {

template <typename Features, int kGroups, int kColumns, typename Buffers>
void add() {
  using Shape = Config<BuiltHeads, Features, Pass::kForward, kGroups, kColumns, Buffers>;
  add_to_catalogue<Shape, Storage<Shape>>(Family::kSm90,
                                          attention_kernel<Shape, ForwardConsumer<Shape>>);
}

template <int kHead>
bool add_all() {
  if constexpr (kHead == 64) {
    add<Plain, 2, 128, Stages<3, 4, 4>>();
    add<Plain, 3, 128, Stages<3, 4, 4>>();
    add<Plain, 2, 128, Stages<3, 4, 4, 0, 4>>();
    add<Plain, 3, 128, Stages<3, 4, 4, 0, 4>>();
    add<Plain, 2, 128, Stages<3, 4, 4, 0, 2>>();
    add<Plain, 3, 64, Stages<3, 4, 4>>();
    add<Masked, 2, 128, Stages<3, 4, 4>>();
    add<With<kDropout>, 2, 128, Stages<3, 4, 4>>();
    add<With<kDropout>, 3, 64, Stages<3, 4, 4>>();
    add<With<kBias>, 2, 128, Stages<2, 3, 3, 3>>();
    add<With<kBias>, 3, 128, Stages<2, 2, 2, 2>>();
    add<General, 2, 128, Stages<2, 3, 3, 3>>();
  } else if constexpr (kHead == 128) {
    add<Plain, 2, 128, Stages<3, 2, 2>>();
    add<Plain, 2, 128, Stages<2, 3, 2>>();
    add<Plain, 2, 128, Stages<3, 2, 2, 0, 1>>();
    add<Plain, 2, 128, Stages<3, 2, 2, 0, 2>>();
    add<Plain, 2, 128, Stages<3, 2, 2, 0, 4>>();
    add<Masked, 2, 128, Stages<2, 3, 2>>();
    add<With<kAlibi>, 2, 128, Stages<2, 3, 2>>();
    add<General, 2, 128, Stages<1, 2, 2, 2>>();
  } else if constexpr (kHead == 192) {
    add<Plain, 2, 128, Stages<1, 2, 2>>();
    add<General, 2, 64, Stages<1, 3, 3, 2>>();
  } else {
    add<Plain, 2, 64, Stages<1, 3, 2>>();
    add<Plain, 2, 80, Stages<1, 2, 2>>();
    add<Plain, 2, 64, Stages<1, 3, 2, 0, 1>>();
    add<With<kSoftcap>, 2, 64, Stages<1, 3, 2>>();
    add<General, 2, 64, Stages<1, 2, 2, 2>>();
  }
  return true;
}

const bool added = add_all<BuiltHeads::kHeadQk>();

}  // namespace
}  // namespace te_attn::flash::sm90
