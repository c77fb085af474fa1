#include "bindings/xla_pass.h"

namespace te_attn::xla {
namespace {

using Setter = void (*)(Tensors&, const Tensor&);

template <Tensor Tensors::* kField>
void set(Tensors& tensors, const Tensor& tensor) {
  tensors.*kField = tensor;
}

template <auto kGroup, auto kField>
void set(Tensors& tensors, const Tensor& tensor) {
  tensors.*kGroup.*kField = tensor;
}

template <Rows Inputs::* kSide, const int* Rows::* kField>
void set_rows(Tensors& tensors, const Tensor& tensor) {
  tensors.inputs.*kSide.*kField = tensor.at<int>(0);
}

const std::map<std::string_view, Setter> kSetters = {
    {"q", set<&Tensors::inputs, &Inputs::q>},
    {"k", set<&Tensors::inputs, &Inputs::k>},
    {"v", set<&Tensors::inputs, &Inputs::v>},
    {"bias", set<&Tensors::inputs, &Inputs::bias>},
    {"mask", set<&Tensors::inputs, &Inputs::mask>},
    {"slopes", set<&Tensors::inputs, &Inputs::slopes>},
    {"sink", set<&Tensors::inputs, &Inputs::sink>},
    {"seed", set<&Tensors::inputs, &Inputs::seed>},
    {"q_cu_seqlens", set_rows<&Inputs::q_rows, &Rows::cu_seqlens>},
    {"q_starts", set_rows<&Inputs::q_rows, &Rows::starts>},
    {"q_offsets", set_rows<&Inputs::q_rows, &Rows::offsets>},
    {"kv_cu_seqlens", set_rows<&Inputs::kv_rows, &Rows::cu_seqlens>},
    {"kv_starts", set_rows<&Inputs::kv_rows, &Rows::starts>},
    {"kv_offsets", set_rows<&Inputs::kv_rows, &Rows::offsets>},
    {"out", set<&Tensors::outputs, &Outputs::out>},
    {"out_residual", set<&Tensors::outputs, &Outputs::out_residual>},
    {"lse", set<&Tensors::outputs, &Outputs::lse>},
    {"lse_residual", set<&Tensors::outputs, &Outputs::lse_residual>},
    {"row_max", set<&Tensors::outputs, &Outputs::row_max>},
    {"dout", set<&Tensors::dout>},
    {"dlse", set<&Tensors::dlse>},
    {"dq", set<&Tensors::gradients, &Gradients::dq>},
    {"dk", set<&Tensors::gradients, &Gradients::dk>},
    {"dv", set<&Tensors::gradients, &Gradients::dv>},
    {"dbias", set<&Tensors::gradients, &Gradients::dbias>},
    {"dsink", set<&Tensors::gradients, &Gradients::dsink>},
};

}  // namespace

Tensors as_tensors(const Arrays& arrays) {
  Tensors tensors;
  for (const Array& array : arrays) {
    const auto found = kSetters.find(array.name);
    if (found == kSetters.end()) {
      throw std::invalid_argument("no kernel takes an array named " + std::string(array.name));
    }
    found->second(tensors, array.tensor);
  }
  return tensors;
}

void* Workspace::require(size_t needed) const {
  if (needed <= bytes) return data;
  throw std::invalid_argument("this call needs " + std::to_string(needed) +
                              " bytes of scratch, and was lowered with " + std::to_string(bytes) +
                              "; lower it again here");
}

}  // namespace te_attn::xla
