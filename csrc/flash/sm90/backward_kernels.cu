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
void add_plain() {
  if constexpr (kHeadQk <= 48) {
    add_each<Pass::kDqDkDv, 128, Stages<2, 2, 2>, Plain>();
    add_tall<Pass::kDq, Stages<2, 4, 4>, Plain>();
    add_each<Pass::kDq, 128, Stages<3, 3, 3>, Plain>(0.9);
    add_tall<Pass::kDkDv, Stages<2, 4, 4>, Plain>();
    add_each<Pass::kDkDv, 64, Unfolded<Stages<3, 4, 4>>, Plain>(0.88);
  } else if constexpr (kHeadQk == 64) {
    add_each<Pass::kDqDkDv, 128, Stages<1, 2, 2>, Plain>();
    add_each<Pass::kDqDkDv, 128, Unfolded<Stages<2, 2, 2>>, Plain>(0.92);
    add_tall<Pass::kDq, Stages<2, 4, 4>, Plain>();
    add_each<Pass::kDq, 128, Stages<3, 3, 3>, Plain>(0.92);
    add_tall<Pass::kDkDv, Stages<2, 4, 4>, Plain>();
    add_each<Pass::kDkDv, 64, Unfolded<Stages<3, 4, 4>>, Plain>(0.88);
  } else if constexpr (kHeadQk <= 96) {
    add_each<Pass::kDqDkDv, 64, Stages<1, 2, 2>, Plain>();
    add_tall<Pass::kDq, Stages<1, 3, 3>, Plain>();
    add_each<Pass::kDq, 64, Stages<2, 3, 3>, Plain>(0.9);
    add_each<Pass::kDkDv, 64, Stages<2, 2, 2>, Plain>();
  } else if constexpr (kHeadQk == 128) {
    add_each<Pass::kDqDkDv, 64, Stages<1, 2, 2>, Plain>();
    add_each<Pass::kDq, 64, Stages<2, 3, 3>, Plain>();
    add_each<Pass::kDkDv, 64, Unfolded<Stages<2, 3, 3>>, Plain>();
  } else if constexpr (kHeadV == 128) {
    add_each<Pass::kDq, 64, Stages<1, 3, 3>, Plain>();
    add_each<Pass::kDkDv, 64, Stages<1, 3, 3>, Plain>();
  } else if constexpr (kHeadQk == 160) {
    add_each<Pass::kDq, 64, Stages<1, 2, 2>, Plain>();
    add_each<Pass::kDkDv, 64, Stages<1, 2, 2>, Plain>();
  } else if constexpr (kHeadQk == 192) {
    // From here on, dk and dv do not fit the registers together.
    add_each<Pass::kDq, 64, Stages<1, 3, 2>, Plain>();
    add_each<Pass::kDk, 64, Stages<1, 3, 2>, Plain>();
    add_each<Pass::kDv, 64, Stages<1, 3, 3>, Plain>();
  } else {
    add_each<Pass::kDq, 64, Stages<1, 2, 1>, Plain>();
    add_each<Pass::kDk, 64, Unfolded<Stages<1, 2, 1>>, Plain>();
    add_each<Pass::kDv, 64, Unfolded<Stages<1, 2, 2>>, Plain>();
  }
}

// The variants that read no bias, and so have room for more buffers.
template <Pass kPass, int kColumns, typename Buffers>
void add_unbiased(float pace = 1) {
  add_each<kPass, kColumns, Buffers, Masked, With<kSoftcap>, With<kAlibi>, With<kDropout>>(pace);
}

template <Pass kPass, int kColumns, typename Buffers>
void add_biased() {
  add_each<kPass, kColumns, Buffers, With<kBias>, With<kBias, kDropout>>();
}

template <int kHeadQk, int kHeadV>
void add_common_features() {
  if constexpr (kHeadQk <= 64) {
    using OnePass = Stages<kHeadQk == 64 ? 1 : 2, 2, 2>;
    add_each<Pass::kDqDkDv, 128, OnePass, Masked, With<kAlibi>>();
    add_each<Pass::kDqDkDv, 128, Unfolded<Stages<2, 2, 2>>, With<kDropout>>(0.92);
    add_each<Pass::kDqDkDv, 128, Stages<2, 2, 2>, Only<kSoftcap>, With<kSoftcap>>();
    using Biased = Stages<1, 2, 2, 1>;
    add_each<Pass::kDqDkDv, 128, Biased, Only<kBias>, Only<kBias, kDropout>,
             With<kBias, kDropout>>();
    // At 64 this spills so much that two passes are as fast.
    if constexpr (kHeadQk < 64) add_each<Pass::kDqDkDv, 128, Biased, With<kBias>>();
    add_tall<Pass::kDq, Stages<2, 4, 4>, Masked>();
    add_unbiased<Pass::kDq, 128, Stages<3, 3, 3>>(0.92);
    add_biased<Pass::kDq, 128, Stages<2, 2, 2, 2>>();
    add_unbiased<Pass::kDkDv, 64, Unfolded<Stages<3, 4, 4>>>(0.88);
    add_biased<Pass::kDkDv, 64, Stages<2, 4, 4, 4>>();
    if constexpr (kHeadQk == 64) add_bias_passes<With<kBias>, With<kBias, kDropout>>();
  } else if constexpr (kHeadQk <= 128) {
    add_unbiased<Pass::kDqDkDv, 64, Stages<1, 2, 2>>();
    add_biased<Pass::kDqDkDv, 64, Stages<1, 2, 2, 2>>();
    add_unbiased<Pass::kDq, 64, Stages<2, 3, 3>>();
    add_biased<Pass::kDq, 64, Stages<1, 3, 3, 3>>();
    add_unbiased<Pass::kDkDv, 64, Unfolded<Stages<2, 3, 3>>>();
    add_biased<Pass::kDkDv, 64, Stages<1, 3, 3, 3>>();
    if constexpr (kHeadQk == 128) {
      add_bias_passes<With<kBias>, With<kBias, kDropout>>();
    } else {
      add_each<Pass::kDqDkDv, 64, Stages<1, 2, 2>, Only<kAlibi>>();
      add_each<Pass::kDq, 64, Stages<2, 3, 3>, Only<kAlibi>>();
      add_each<Pass::kDkDv, 64, Stages<2, 2, 2>, Only<kAlibi>>();
    }
  } else if constexpr (kHeadV == 128) {
    add_unbiased<Pass::kDq, 64, Stages<1, 3, 3>>();
    add_each<Pass::kDq, 64, Stages<1, 3, 2, 2>, With<kBias>>();
    add_each<Pass::kDkDv, 64, Stages<1, 3, 3>, Masked>();
    add_each<Pass::kDkDv, 64, Stages<1, 2, 2, 2>, With<kBias>>();
    add_each<Pass::kDk, 64, Stages<1, 3, 3>, With<kSoftcap>, With<kAlibi>, With<kDropout>>();
    add_each<Pass::kDv, 64, Stages<1, 3, 3>, With<kSoftcap>, With<kAlibi>, With<kDropout>>();
    add_bias_passes<With<kBias>>();
  } else if constexpr (kHeadQk == 160) {
    add_each<Pass::kDq, 64, Stages<1, 2, 2>, Masked>();
    add_each<Pass::kDq, 64, Stages<1, 2, 2, 2>, With<kBias>>();
    add_each<Pass::kDkDv, 64, Stages<1, 2, 2>, Masked>();
    add_each<Pass::kDkDv, 64, Stages<1, 2, 2, 2>, With<kBias>>();
  } else if constexpr (kHeadQk == 192) {
    add_unbiased<Pass::kDq, 64, Stages<1, 3, 2>>();
    add_each<Pass::kDq, 64, Stages<1, 2, 2, 2>, With<kBias>>();
    add_unbiased<Pass::kDk, 64, Stages<1, 3, 2>>();
    add_each<Pass::kDk, 64, Stages<1, 2, 2, 2>, With<kBias>>();
    add_unbiased<Pass::kDv, 64, Stages<1, 3, 3>>();
    add_each<Pass::kDv, 64, Stages<1, 2, 2, 2>, With<kBias>>();
    add_bias_passes<With<kBias>>();
  } else {
    // The passes for dq and dk have no room for a bias, and read it from global memory.
    add_unbiased<Pass::kDq, 64, Stages<1, 2, 1>>();
    add_each<Pass::kDq, 64, Stages<1, 2, 1>, With<kBias>>();
    add_unbiased<Pass::kDk, 64, Unfolded<Stages<1, 2, 1>>>();
    add_each<Pass::kDk, 64, Stages<1, 2, 1>, With<kBias>>();
    add_unbiased<Pass::kDv, 64, Unfolded<Stages<1, 2, 2>>>();
    add_each<Pass::kDv, 64, Stages<1, 2, 2, 1>, With<kBias>>();
    add_bias_passes<With<kBias>>();
  }
}

template <Pass kPass, int kColumns, typename Buffers>
void add_rare_biases() {
  add_each<kPass, kColumns, Buffers, With<kBias, kScaledBias>, WithFloat32Bias, General>();
}

// The other head sizes run these in the next kernel up.
template <int kHeadQk, int kHeadV>
void add_rare_features() {
  if constexpr (kHeadQk == 64) {
    add_rare_biases<Pass::kDq, 128, Stages<2, 2, 2, 2>>();
    add_rare_biases<Pass::kDkDv, 64, Stages<2, 4, 4, 4>>();
    add_bias_passes<General>();
  } else if constexpr (kHeadQk == 128) {
    add_rare_biases<Pass::kDqDkDv, 64, Stages<1, 2, 2, 2>>();
    add_rare_biases<Pass::kDq, 64, Stages<1, 3, 3, 3>>();
    add_rare_biases<Pass::kDkDv, 64, Stages<1, 3, 3, 3>>();
    add_bias_passes<General>();
  } else if constexpr (kHeadQk == 192 && kHeadV == 128) {
    add_each<Pass::kDq, 64, Stages<1, 3, 2, 2>, General>();
    add_each<Pass::kDk, 64, Stages<1, 3, 2, 2>, General>();
    add_each<Pass::kDv, 64, Stages<1, 3, 3, 2>, General>();
    add_bias_passes<General>();
  } else if constexpr (kHeadQk == 256) {
    add_each<Pass::kDq, 64, Stages<1, 2, 1>, General>();
    add_each<Pass::kDk, 64, Unfolded<Stages<1, 2, 1>>, General>();
    add_each<Pass::kDv, 64, Stages<1, 2, 2, 1>, General>();
    add_bias_passes<General>();
  }
}

template <int kHeadQk, int kHeadV>
bool add_all() {
  add_plain<kHeadQk, kHeadV>();
  add_common_features<kHeadQk, kHeadV>();
  add_rare_features<kHeadQk, kHeadV>();
  return true;
}

const bool added = add_all<BuiltHeads::kHeadQk, BuiltHeads::kHeadV>();

}  // namespace
}  // namespace te_attn::flash::sm90
