// The backward tiles of the sm90 family.
#include "flash/sm90/backward.cuh"
#include "flash/sm90/config.cuh"

namespace te_attn::flash::sm90 {
namespace {

template <typename Features, Pass kPass, int kColumns, typename Buffers, int kGroups = 2>
void add() {
  using Shape = Config<BuiltHeads, Features, kPass, kGroups, kColumns, Buffers>;
  add_to_catalogue<Shape, Storage<Shape>>(Family::kSm90,
                                          attention_kernel<Shape, BackwardConsumer<Shape>>);
}

template <int kHead>
bool add_all() {
  if constexpr (kHead == 64) {
    add<Plain, Pass::kDqDkDv, 128, Stages<2, 2, 2>>();
    add<Plain, Pass::kDq, 128, Stages<2, 4, 4>>();
    add<Plain, Pass::kDq, 128, Stages<2, 4, 4, 0, 2>>();
    add<Plain, Pass::kDkDv, 128, Stages<2, 4, 4>>();
    add<Plain, Pass::kDkDv, 128, Stages<2, 4, 4, 0, 2>>();
    add<Plain, Pass::kDkDv, 64, Stages<2, 4, 4, 0, 2>, 3>();
    add<With<kDropout>, Pass::kDqDkDv, 128, Stages<2, 2, 2>>();
    add<With<kDropout>, Pass::kDq, 128, Stages<2, 4, 4>>();
    add<With<kDropout>, Pass::kDkDv, 64, Stages<2, 4, 4>>();
    add<With<kBias>, Pass::kDq, 128, Stages<2, 2, 2, 2>>();
    add<With<kBias>, Pass::kDkDv, 64, Stages<2, 4, 4, 4>>();
    add<General, Pass::kDq, 128, Stages<2, 2, 2, 2>>();
    add<General, Pass::kDkDv, 64, Stages<2, 4, 4, 4>>();
  } else if constexpr (kHead == 128) {
    add<Plain, Pass::kDqDkDv, 64, Stages<1, 3, 3>>();
    add<Plain, Pass::kDqDkDv, 64, Stages<1, 2, 2, 0, 1>>();
    add<Plain, Pass::kDq, 128, Stages<1, 3, 2>>();
    add<Plain, Pass::kDq, 64, Stages<2, 3, 3>>();
    add<Plain, Pass::kDq, 64, Stages<2, 3, 3, 0, 2>>();
    add<Plain, Pass::kDkDv, 64, Stages<2, 3, 3>>();
    add<Plain, Pass::kDkDv, 64, Stages<2, 3, 3, 0, 2>>();
    add<Plain, Pass::kDkDv, 64, Stages<2, 3, 3, 0, 8>>();
    add<Masked, Pass::kDqDkDv, 64, Stages<1, 3, 3>>();
    add<With<kAlibi>, Pass::kDqDkDv, 64, Stages<1, 3, 3>>();
    add<General, Pass::kDqDkDv, 64, Stages<1, 2, 2, 2>>();
    add<General, Pass::kDq, 64, Stages<1, 3, 3, 3>>();
    add<General, Pass::kDkDv, 64, Stages<1, 3, 3, 3>>();
  } else if constexpr (kHead == 192) {
    add<Plain, Pass::kDq, 64, Stages<1, 3, 3>>();
    add<Plain, Pass::kDkDv, 64, Stages<1, 3, 3>>();
    add<Plain, Pass::kDkDv, 64, Stages<1, 3, 3, 0, 2>>();
    add<General, Pass::kDq, 64, Stages<1, 3, 2, 2>>();
    add<General, Pass::kDk, 64, Stages<1, 3, 2, 2>>();
    add<General, Pass::kDv, 64, Stages<1, 3, 3, 2>>();
  } else {
    // dk and dv do not fit the registers together.
    add<Plain, Pass::kDq, 64, Stages<1, 2, 1>>();
    add<Plain, Pass::kDk, 64, Stages<1, 2, 1>>();
    add<Plain, Pass::kDv, 64, Stages<1, 2, 2>>();
    add<General, Pass::kDq, 64, Stages<1, 2, 1>>();
    add<General, Pass::kDk, 64, Stages<1, 2, 1>>();
    add<General, Pass::kDv, 64, Stages<1, 2, 2, 1>>();
  }
  return true;
}

const bool added = add_all<BuiltHeads::kHeadQk>();

}  // namespace
}  // namespace te_attn::flash::sm90
