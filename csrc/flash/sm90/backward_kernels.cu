// The backward tiles of the sm90 family.
#include "flash/sm90/backward.cuh"
#include "flash/sm90/bias_gradient.cuh"
#include "flash/sm90/config.cuh"

namespace te_attn::flash::sm90 {
namespace {

template <typename Shape>
void add(Suits suits) {
  add_to_catalogue<Shape, Storage<Shape>>(Family::kSm90,
                                          attention_kernel<Shape, BackwardConsumer<Shape>>, suits);
}

template <Pass kPass, int kColumns, typename Buffers, typename... Variants>
void add_each(Suits suits = Suits::kAny) {
  (add<Config<BuiltHeads, Variants, kPass, 2, kColumns, Buffers>>(suits), ...);
}

// The variants that read no bias, and so have room for more buffers.
template <Pass kPass, int kColumns, typename Buffers>
void add_unbiased() {
  add_each<kPass, kColumns, Buffers, Plain, Masked, With<kSoftcap>, With<kAlibi>, With<kDropout>>();
}

template <typename Features>
void add_bias_pass() {
  using Shape = BiasConfig<BuiltHeads, Features>;
  add_to_catalogue<Shape, BiasStorage<Shape>>(Family::kSm90, bias_gradient_kernel<Shape>);
}

template <int kHead>
bool add_all() {
  if constexpr (kHead <= 128) add_bias_pass<With<kBias>>();
  if constexpr (kHead == 64) add_bias_pass<With<kBias, kDropout>>();
  add_bias_pass<General>();
  if constexpr (kHead == 64) {
    add_each<Pass::kDqDkDv, 128, Stages<2, 2, 2>, Plain, Masked, With<kAlibi>, With<kDropout>>();
    add_unbiased<Pass::kDq, 128, Stages<3, 3, 3>>();
    add_each<Pass::kDq, 128, Stages<2, 2, 2, 2>, With<kBias>, With<kBias, kDropout>, General>();
    add_each<Pass::kDkDv, 128, Stages<3, 3, 3>, Plain>(Suits::kLongRows);
    add_unbiased<Pass::kDkDv, 64, Stages<3, 4, 4>>();
    add_each<Pass::kDkDv, 64, Stages<2, 4, 4, 4>, With<kBias>, With<kBias, kDropout>, General>();
  } else if constexpr (kHead == 128) {
    add_unbiased<Pass::kDqDkDv, 64, Stages<1, 2, 2>>();
    add_each<Pass::kDqDkDv, 64, Stages<1, 2, 2, 2>, With<kBias>, General>();
    add_unbiased<Pass::kDq, 64, Stages<2, 3, 3>>();
    add_each<Pass::kDq, 64, Stages<1, 3, 3, 3>, With<kBias>, General>();
    add_unbiased<Pass::kDkDv, 64, Stages<2, 3, 3>>();
    add_each<Pass::kDkDv, 64, Stages<1, 3, 3, 3>, With<kBias>, General>();
  } else if constexpr (kHead == 192) {
    add_each<Pass::kDq, 64, Stages<1, 3, 3>, Plain>();
    add_each<Pass::kDkDv, 64, Stages<1, 3, 3>, Plain>();
    add_each<Pass::kDq, 64, Stages<1, 3, 2, 2>, General>();
    add_each<Pass::kDk, 64, Stages<1, 3, 2, 2>, General>();
    add_each<Pass::kDv, 64, Stages<1, 3, 3, 2>, General>();
  } else {
    // dk and dv do not fit the registers together.
    add_each<Pass::kDq, 64, Stages<1, 2, 1>, Plain, With<kSoftcap>, General>();
    add_each<Pass::kDk, 64, Stages<1, 2, 1>, Plain, With<kSoftcap>, General>();
    add_each<Pass::kDv, 64, Stages<1, 2, 2>, Plain, With<kSoftcap>>();
    add_each<Pass::kDv, 64, Stages<1, 2, 2, 1>, General>();
  }
  return true;
}

const bool added = add_all<BuiltHeads::kHeadQk>();

}  // namespace
}  // namespace te_attn::flash::sm90
