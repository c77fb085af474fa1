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
void add_plain() {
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
    add_each<4, 64, Stages<2, 6, 6>, Plain>(0.96);
    add_each<3, 128, Stages<3, 4, 4>, Plain>();
    add_each<2, 128, Stages<3, 4, 4>, Plain>(0.8);
    add_each<3, 64, Stages<3, 4, 4>, Plain>(0.85);
    add_each<2, 48, Twice, Plain>(0.78);
    add_each<1, 128, Resident<2, Stages<3, 2, 3>>, Plain>(0.7);
    add_decoding<3, 128, Stages<2, 4, 4>, Plain>(0.98);
    add_decoding<2, 128, Stages<2, 4, 4>, Plain>(0.75);
    add_decoding<1, 128, Stages<2, 2, 2>, Plain>(0.52);
  } else if constexpr (kHeadQk <= 96) {
    add_each<3, 80, Stages<2, 3, 3>, Plain>();
    add_each<2, 128, Stages<3, 2, 2>, Plain>(0.94);
    add_each<2, 80, Stages<3, 3, 3>, Plain>(0.84);
    add_each<2, 64, Stages<3, 4, 4>, Plain>(0.83);
    add_each<1, 64, Resident<2, Stages<2, 2, 2>>, Plain>(0.64);
  } else if constexpr (kHeadQk == 128) {
    add_each<2, 128, Stages<3, 2, 2>, Plain>();
    add_each<3, 64, Stages<2, 3, 3>, Plain>(0.95);
    add_each<2, 80, Stages<3, 3, 3>, Plain>(0.88);
    add_each<2, 64, Stages<3, 4, 4>, Plain>(0.86);
    add_each<1, 64, Resident<2, Stages<2, 2, 2>>, Plain>(0.67);
    add_each<1, 128, Stages<2, 3, 3>, Plain>(0.7);
    add_decoding<3, 64, Stages<2, 3, 3>, Plain>(1);
    add_decoding<2, 128, Stages<2, 2, 2>, Plain>(0.95);
    add_decoding<1, 64, Stages<2, 2, 2>, Plain>(0.6);
    add_decoding<1, 128, Stages<2, 2, 2>, Plain>(0.5);  // for batch invariance
  } else if constexpr (kHeadV == 128) {
    add_each<2, 128, Stages<1, 2, 2>, Plain>();
    add_each<2, 64, Stages<2, 3, 3>, Plain>(0.8);  // for batch invariance
  } else if constexpr (kHeadQk <= 192) {
    add_each<2, 96, Stages<1, 2, 2>, Plain>();
    add_each<2, 64, Stages<2, 3, 2>, Plain>(0.9);
  } else if constexpr (kHeadQk == 256) {
    add_each<2, 64, Stages<1, 3, 2>, Plain>();
    add_decoding<2, 64, Stages<1, 3, 2>, Plain>(0.98);
    add_decoding<1, 64, Stages<1, 3, 3>, Plain>(0.65);
  } else if constexpr (kHeadQk == 512) {
    add_each<2, 64, Stages<1, 1, 1>, Plain>();
    add_decoding<1, 64, Stages<1, 2, 1>, Plain>(0.9);
  } else {
    add_each<1, 32, Stages<1, 3, 2>, Plain>();
    add_decoding<1, 32, Stages<1, 3, 2>, Plain>(0.95);
  }
}

// The variants that read no bias, and so have room for more buffers.
template <int kColumns, typename Buffers>
void add_unbiased(float pace = 1) {
  add_each<2, kColumns, Buffers, Masked, With<kSoftcap>, With<kAlibi>, With<kDropout>>(pace);
}

// Two blocks share a multiprocessor, which is what short sequences need.
template <int kHeadQk>
void add_small_tiles() {
  using Unbiased = Resident<2, Stages<3, 3, 3>>;
  if constexpr (kHeadQk < 64) {
    using Biased = Resident<2, Stages<2, 2, 2, 2>>;
    add_each<2, 64, Unbiased, Masked, With<kSoftcap>, With<kDropout>>(0.97);
    add_each<2, 64, Biased, Only<kBias>, With<kBias>, Only<kBias, kDropout>>(0.88);
  } else {
    using Biased = Resident<2, Stages<2, 3, 3, 2>>;
    add_each<2, 32, Unbiased, Masked, With<kDropout>>(0.74);
    add_each<2, 48, Biased, Only<kBias>>(0.75);
    add_each<2, 32, Biased, With<kBias>, Only<kBias, kDropout>>(0.68);
  }
  add_each<1, 128, Resident<2, Stages<3, 2, 3>>, Only<kAlibi>>(0.7);
}

template <int kHeadQk, int kHeadV>
void add_common_features() {
  if constexpr (kHeadQk <= 64) {
    add_each<4, 64, Stages<2, 6, 6>, Masked>(0.96);
    add_each<3, 128, Stages<3, 4, 4>, Masked, Only<kSoftcap>, Only<kAlibi>, Only<kDropout>>();
    add_each<3, 128, Stages<2, 3, 2, 2>, Only<kBias>>();
    add_each<4, 64, Stages<2, 6, 6>, Only<kDropout>, With<kDropout>>(1.03);
    add_each<4, 64, Stages<2, 3, 3, 3>, Only<kBias>, With<kBias>>(0.94);
    add_each<4, 64, Stages<2, 3, 3, 3>, Only<kBias, kDropout>>(0.85);
    add_unbiased<128, Stages<3, 4, 4>>(0.8);
    add_each<2, 128, Stages<3, 4, 4>, Only<kDropout>>(0.85);
    add_each<2, 128, Stages<2, 3, 3, 3>, Only<kBias, kDropout>, With<kBias>, With<kBias, kDropout>>(
        0.8);
    add_small_tiles<kHeadQk>();
  } else if constexpr (kHeadQk <= 128) {
    add_each<2, 128, Stages<3, 2, 2>, Only<kSoftcap>, Only<kAlibi>, Only<kDropout>>();
    add_unbiased<128, Stages<3, 2, 2>>();
    add_each<2, 128, Stages<1, 2, 2, 2>, Only<kBias>, With<kBias>, With<kBias, kDropout>>();
    add_each<3, 64, Stages<2, 3, 3>, With<kDropout>>(1.02);
    add_each<1, 64, Resident<2, Stages<2, 2, 2>>, Only<kAlibi>>(0.67);
  } else if constexpr (kHeadV == 128) {
    add_unbiased<128, Stages<1, 2, 2>>();
    add_each<2, 64, Stages<1, 3, 3, 2>, With<kBias>>();
  } else if constexpr (kHeadQk <= 192) {
    add_unbiased<64, Stages<2, 3, 2>>();
    add_each<2, 64, Stages<1, 3, 3, 2>, With<kBias>>();
  } else if constexpr (kHeadQk == 256) {
    add_unbiased<64, Stages<1, 3, 2>>();
    add_each<2, 64, Stages<1, 2, 2, 2>, With<kBias>>();
  }
}

// The other head sizes run these in the next kernel up.
template <int kHeadQk, int kHeadV>
void add_rare_features() {
  if constexpr (kHeadQk == 64) {
    add_each<2, 128, Stages<2, 3, 3, 3>, With<kBias, kScaledBias>, General>(0.8);
    add_each<2, 128, Stages<2, 2, 2, 4>, WithFloat32Bias>(0.8);
    add_decoding<1, 128, Stages<2, 2, 2>, General>(0.52);
  } else if constexpr (kHeadQk == 128) {
    add_each<2, 128, Stages<1, 2, 2, 2>, With<kBias, kScaledBias>, General>();
    add_each<2, 64, Stages<2, 3, 3, 4>, WithFloat32Bias>(0.86);
    add_decoding<1, 128, Stages<2, 2, 2>, General>(0.65);
  } else if constexpr (kHeadQk == 192 && kHeadV == 128) {
    add_each<2, 64, Stages<1, 3, 3, 2>, General>();
  } else if constexpr (kHeadQk == 256) {
    add_each<2, 64, Stages<1, 2, 2, 2>, General>();
    add_decoding<1, 64, Stages<1, 3, 3>, General>(0.65);
  } else if constexpr (kHeadQk == 512) {
    add_each<2, 64, Stages<1, 1, 1>, General>();
    add_decoding<1, 64, Stages<1, 2, 1>, General>(0.9);
  } else if constexpr (kHeadQk == 576) {
    add_each<1, 32, Stages<1, 3, 2>, General>();
    add_decoding<1, 32, Stages<1, 3, 2>, General>(0.95);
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
