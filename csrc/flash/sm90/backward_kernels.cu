// The backward tiles of the sm90 family. Where a pass has several, each has its measured pace.
#include "flash/catalogue.cuh"
#include "flash/sm90/backward.cuh"
#include "flash/sm90/bias_gradient.cuh"

namespace te_attn::flash::sm90 {
namespace {

template <typename Shape>
void add(float pace) {
  CatalogueEntry& entry = add_to_catalogue<Shape, Storage<Shape>>(
      Family::kSm90, {"flash/sm90/backward.cuh", "sm90::backward_kernel"}, Lengths::kAny,
      pace * Shape::kFeaturePace);
  if constexpr (kIsBuilt<Shape>) entry.build(backward_kernel<Shape>);
}

template <Pass kPass, int kColumns, typename Buffers, typename... Variants>
void add_each(float pace = 1) {
  (add<Config<BuiltHeads, Variants, kPass, 2, kColumns, Buffers>>(pace), ...);
}

// With a third group of rows.
template <Pass kPass, typename Buffers, typename... Variants>
void add_tall() {
  (add<Config<BuiltHeads, Variants, kPass, 3, 64, Buffers>>(1), ...);
}

// The variants that read no bias, and so have room for more buffers.
template <Pass kPass, int kColumns, typename Buffers>
void add_unbiased(float pace = 1) {
  add_each<kPass, kColumns, Buffers, Plain, Masked, With<kSoftcap>, With<kAlibi>, With<kDropout>>(
      pace);
}

// The variants that read a bias.
template <Pass kPass, int kColumns, typename Buffers, typename... Others>
void add_biased() {
  add_each<kPass, kColumns, Buffers, With<kBias>, With<kBias, kScaledBias>, WithFloat32Bias,
           Others..., General>();
}

template <typename... Variants>
void add_bias_passes() {
  const auto add_one = [](auto shape) {
    using Shape = decltype(shape);
    CatalogueEntry& entry = add_to_catalogue<Shape, BiasStorage<Shape>>(
        Family::kSm90, {"flash/sm90/bias_gradient.cuh", "sm90::bias_gradient_kernel"},
        Lengths::kAny, Shape::kGeneral ? 0.6f : 1);
    if constexpr (kIsBuilt<Shape>) entry.build(bias_gradient_kernel<Shape>);
  };
  (add_one(BiasConfig<BuiltHeads, Variants>{}), ...);
}

template <int kHeadQk, int kHeadV>
bool add_all() {
  if constexpr (kHeadQk <= 48) {
    add_each<Pass::kDqDkDv, 128, Stages<2, 2, 2>, Plain>();
    add_tall<Pass::kDq, Stages<2, 4, 4>, Plain>();
    add_each<Pass::kDq, 128, Stages<3, 3, 3>, Plain>(0.9);
    add_tall<Pass::kDkDv, Stages<2, 4, 4>, Plain>();
    add_each<Pass::kDkDv, 64, Unfolded<Stages<3, 4, 4>>, Plain>(0.88);
  } else if constexpr (kHeadQk == 64) {
    add_each<Pass::kDqDkDv, 128, Stages<1, 2, 2>, Plain, Masked, With<kAlibi>>();
    add_each<Pass::kDqDkDv, 128, Unfolded<Stages<2, 2, 2>>, Plain, With<kDropout>>(0.92);
    add_tall<Pass::kDq, Stages<2, 4, 4>, Plain, Masked>();
    add_unbiased<Pass::kDq, 128, Stages<3, 3, 3>>(0.92);
    add_biased<Pass::kDq, 128, Stages<2, 2, 2, 2>, With<kBias, kDropout>>();
    add_tall<Pass::kDkDv, Stages<2, 4, 4>, Plain>();
    add_unbiased<Pass::kDkDv, 64, Unfolded<Stages<3, 4, 4>>>(0.88);
    add_biased<Pass::kDkDv, 64, Stages<2, 4, 4, 4>, With<kBias, kDropout>>();
    add_bias_passes<With<kBias>, With<kBias, kDropout>, General>();
  } else if constexpr (kHeadQk <= 96) {
    add_each<Pass::kDqDkDv, 64, Stages<1, 2, 2>, Plain, Only<kAlibi>>();
    add_tall<Pass::kDq, Stages<1, 3, 3>, Plain>();
    add_each<Pass::kDq, 64, Stages<2, 3, 3>, Plain, Only<kAlibi>>(0.9);
    add_each<Pass::kDkDv, 64, Stages<2, 2, 2>, Plain, Only<kAlibi>>();
  } else if constexpr (kHeadQk == 128) {
    add_unbiased<Pass::kDqDkDv, 64, Stages<1, 2, 2>>();
    add_biased<Pass::kDqDkDv, 64, Stages<1, 2, 2, 2>>();
    add_unbiased<Pass::kDq, 64, Stages<2, 3, 3>>();
    add_biased<Pass::kDq, 64, Stages<1, 3, 3, 3>>();
    add_unbiased<Pass::kDkDv, 64, Unfolded<Stages<2, 3, 3>>>();
    add_biased<Pass::kDkDv, 64, Stages<1, 3, 3, 3>>();
    add_bias_passes<With<kBias>, General>();
  } else if constexpr (kHeadV == 128) {
    add_each<Pass::kDq, 64, Stages<1, 3, 3>, Plain>();
    add_each<Pass::kDkDv, 64, Stages<1, 3, 3>, Plain>();
    add_each<Pass::kDq, 64, Stages<1, 3, 2, 2>, General>();
    add_each<Pass::kDk, 64, Stages<1, 3, 2, 2>, General>();
    add_each<Pass::kDv, 64, Stages<1, 3, 3, 2>, General>();
    add_bias_passes<General>();
  } else if constexpr (kHeadQk == 160) {
    add_each<Pass::kDq, 64, Stages<1, 2, 2>, Plain>();
    add_each<Pass::kDkDv, 64, Stages<1, 2, 2>, Plain>();
  } else if constexpr (kHeadQk == 192) {
    // From here on, dk and dv do not fit the registers together.
    add_each<Pass::kDq, 64, Stages<1, 3, 2>, Plain>();
    add_each<Pass::kDk, 64, Stages<1, 3, 2>, Plain>();
    add_each<Pass::kDv, 64, Stages<1, 3, 3>, Plain>();
  } else {
    add_each<Pass::kDq, 64, Stages<1, 2, 1>, Plain, With<kSoftcap>, General>();
    add_each<Pass::kDk, 64, Unfolded<Stages<1, 2, 1>>, Plain, With<kSoftcap>, General>();
    add_each<Pass::kDv, 64, Unfolded<Stages<1, 2, 2>>, Plain, With<kSoftcap>>();
    add_each<Pass::kDv, 64, Stages<1, 2, 2, 1>, General>();
    add_bias_passes<General>();
  }
  return true;
}

const bool added = add_all<BuiltHeads::kHeadQk, BuiltHeads::kHeadV>();

}  // namespace
}  // namespace te_attn::flash::sm90
