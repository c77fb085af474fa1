// The tiles of the sliced family, in order of preference. NVRTC compiles each on its first use.
#include "flash/catalogue.cuh"
#include "flash/sliced/kernels.cuh"

namespace te_attn::flash::sliced {
namespace {

constexpr Pass kForward = Pass::kForward, kDecode = Pass::kDecode, kDq = Pass::kDq, kDk = Pass::kDk,
               kDv = Pass::kDv, kDkDv = Pass::kDkDv, kDbias = Pass::kDbias;

template <typename Shape, typename Storage>
void add_kernel(const char* name, Lengths lengths) {
  static_assert(sizeof(Storage) <= 227 * 1024, "more shared memory than any GPU has");
  CatalogueEntry& entry = add_to_catalogue<Shape, Storage>(
      Family::kSliced, {"flash/sliced/kernels.cuh", name}, lengths);
  entry.needs_hopper = Shape::Cores::kNeedsHopper;
  entry.needs_values_in_keys = Shape::kValuesInKeys;
}

template <typename Shape>
void add_shape(Lengths lengths) {
  if constexpr (Shape::kValuesInKeys) {
    add_kernel<Shape, LatentStorage<Shape>>("sliced::latent_forward_kernel", lengths);
  } else if constexpr (is_forward(Shape::kPass)) {
    add_kernel<Shape, ForwardStorage<Shape>>("sliced::forward_kernel", lengths);
  } else if constexpr (Shape::kPass != kDbias) {
    add_kernel<Shape, BackwardStorage<Shape>>("sliced::backward_kernel", lengths);
  } else if constexpr (Shape::kGeneral) {
    add_kernel<Shape, BiasGradientStorage<Shape>>("sliced::bias_gradient_kernel", lengths);
  }
}

template <int kTileRows, int kTileColumns, int kBlocksPerSm = 1>
struct Tile {
  template <typename Head, typename Features, Pass kPass, typename Cores>
  using Shape = Config<Head, Features, kPass, Cores, kTileRows, kTileColumns, kBlocksPerSm>;
};

template <typename Head, typename Cores, typename Size, Pass... kPasses>
void add(Lengths lengths = Lengths::kAny) {
  (add_shape<typename Size::template Shape<Head, Plain, kPasses, Cores>>(lengths), ...);
  if constexpr (Head::kHeadQk <= 64) {
    (add_shape<typename Size::template Shape<Head, Biased, kPasses, Cores>>(lengths), ...);
  }
  (add_shape<typename Size::template Shape<Head, General, kPasses, Cores>>(lengths), ...);
}

template <int kHead, int kSlices>
using Float32 = Slices<float, kHead, kHead, kSlices>;

// Splitting a streamed tile costs the same for any number of rows, so tiles are as tall as shared
// memory allows.
template <int kHead>
void add_float32_for_hopper() {
  using Whole = Float32<kHead, 1>;
  if constexpr (kHead <= 64) {
    add<Whole, GroupCores, Tile<128, 64, 2>, kForward, kDecode, kDbias>();
    add<Whole, GroupCores, Tile<128, 32, 2>, kDq>();
    add<Whole, GroupCores, Tile<128, 64>, kDkDv>();
    add<Whole, GroupCores, Tile<64, 64, 3>, kDecode, kDq, kDbias>(Lengths::kShort);
    add<Whole, GroupCores, Tile<64, 32, 3>, kDkDv>(Lengths::kShort);
  } else if constexpr (kHead <= 128) {
    add<Whole, GroupCores, Tile<128, 64>, kForward, kDecode, kDq, kDbias>();
    add<Whole, GroupCores, Tile<128, 32>, kDkDv>();
    add<Whole, GroupCores, Tile<64, 32, 2>, kDecode, kDq, kDkDv, kDbias>(Lengths::kShort);
  } else if constexpr (kHead == 192) {
    add<Whole, GroupCores, Tile<128, 64>, kForward, kDecode>();
    add<Float32<kHead, 3>, GroupCores, Tile<64, 32>, kDq, kDkDv>();
  } else if constexpr (kHead == 256) {
    add<Whole, GroupCores, Tile<128, 32>, kForward, kDecode>();
    add<Float32<kHead, 2>, GroupCores, Tile<64, 32>, kDq, kDk, kDv>();
  } else if constexpr (kHead == 384) {
    add<Float32<kHead, 2>, GroupCores, Tile<64, 32>, kForward, kDecode>();
  } else if constexpr (kHead == 512) {
    add<Float32<kHead, 2>, GroupCores, Tile<64, 16>, kForward, kDecode>();
  }
}

// About eight warps in all.
constexpr int rows_for(int slices) { return 16 * larger(8 / slices, 1); }

// Each pass has a tile here that fits 99 KB. The backward holds two operands in registers, so its
// slices are narrower.
template <int kHead>
void add_float32_for_any_gpu() {
  using Narrow = Float32<kHead, kHead == 96 ? 3 : ceil_div(kHead, 64)>;
  using Broad = std::conditional_t<kHead == 576, Narrow, Float32<kHead, ceil_div(kHead, 128)>>;
  constexpr int kColumns = kHead <= 256 ? 32 : 16, kRows = rows_for(Narrow::kSlices);
  add<Broad, WarpCores, Tile<rows_for(Broad::kSlices), kColumns>, kForward, kDecode>();
  if constexpr (kHead == 384 || kHead == 512) {
    // It spills some registers, but twice the rows are worth that.
    add<Broad, WarpCores, Tile<32, kColumns>, kDq>();
  } else {
    add<Narrow, WarpCores, Tile<kRows, kColumns>, kDq>();
  }
  add<Narrow, WarpCores, Tile<kRows, kColumns>, kDbias>();
  // One pass for both would displace Hopper's two at 256, and has too few registers at 576.
  if constexpr (kHead != 256 && kHead != 576) {
    add<Narrow, WarpCores, Tile<kRows, (kHead <= 128 ? 32 : 16)>, kDkDv>();
  }
  if constexpr (kHead >= 256) add<Narrow, WarpCores, Tile<kRows, kColumns>, kDk, kDv>();
  add<Narrow, WarpCores, Tile<16, kColumns>, kDecode>(Lengths::kShort);
  if constexpr (kHead <= 128)
    add<Narrow, WarpCores, Tile<16, 16>, kDq, kDkDv, kDbias>(Lengths::kShort);
}

template <typename Element>
void add_wide_heads() {
  add<SharedSlices<Element, 384, 384, 2>, GroupCores, Tile<64, 64>, kDecode>();
  add<SharedSlices<Element, 512, 512, 2>, GroupCores, Tile<64, 32>, kDecode>();
  add<SharedSlices<Element, 576, 512, 2>, GroupCores, Tile<64, 32>, kDecode>();
  add<SharedSlices<Element, 576, 512, 3>, WarpCores, Tile<32, 32>, kDecode>();

  add<Slices<Element, 320, 320, 1>, GroupCores, Tile<128, 64>, kForward>();
  add<Slices<Element, 384, 384, 1>, GroupCores, Tile<128, 32>, kForward>();
  add<Slices<Element, 384, 384, 2>, GroupCores, Tile<64, 64>, kDecode, kDq, kDk, kDv>();
  add<Slices<Element, 512, 512, 2>, GroupCores, Tile<64, 64>, kDecode, kDv>();
  add<Slices<Element, 512, 512, 2>, GroupCores, Tile<64, 32>, kDq, kDk>();
  add<Slices<Element, 576, 512, 2>, GroupCores, Tile<64, 32>, kDecode, kDq, kDk, kDv>();
  add<Slices<Element, 576, 512, 4>, WarpCores, Tile<32, 32>, kDecode, kDq, kDk, kDv, kDbias>();
}

template <int... kFloat32Heads>
bool add_all() {
  (add_float32_for_hopper<kFloat32Heads>(), ...);
  (add_float32_for_any_gpu<kFloat32Heads>(), ...);
  add_wide_heads<__half>();
  add_wide_heads<__nv_bfloat16>();
  return true;
}

const bool added = add_all<32, 64, 96, 128, 192, 256, 384, 512, 576>();

}  // namespace
}  // namespace te_attn::flash::sliced
