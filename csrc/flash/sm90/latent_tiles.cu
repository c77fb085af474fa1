// The tiles for decoding over a latent cache. NVRTC compiles each when it is first used.
#include "flash/catalogue.cuh"
#include "flash/sm90/latent_forward.cuh"

namespace te_attn::flash::sm90 {
namespace {

constexpr float kPace = 0.9;

template <typename Shape>
void add_shape() {
  CatalogueEntry& entry = add_to_catalogue<Shape, Storage<Shape>>(
      Family::kSm90, {"flash/sm90/latent_forward.cuh", "sm90::latent_forward_kernel"},
      Lengths::kAny, kPace * Shape::kFeaturePace);
  entry.needs_values_in_keys = true;
}

template <typename HeadSizes, int kStages>
void add() {
  add_shape<LatentConfig<HeadSizes, Plain, kStages>>();
  add_shape<LatentConfig<HeadSizes, General, kStages>>();
}

template <typename Element>
bool add_all() {
  add<Heads<Element, 384, 384>, 3>();
  add<Heads<Element, 512, 512>, 2>();
  add<Heads<Element, 576, 512>, 2>();
  return true;
}

const bool added = add_all<__half>() && add_all<__nv_bfloat16>();

}  // namespace
}  // namespace te_attn::flash::sm90
