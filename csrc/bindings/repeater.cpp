#include "bindings/repeater.h"

#include <array>

namespace te_attn::bindings {
namespace {

using Addresses = std::array<uintptr_t, 29>;

Addresses addresses_of(const py::tuple& given, const py::tuple& results) {
  Addresses addresses{};
  size_t count = 0;
  for (const py::tuple* holders : {&given, &results}) {
    for (py::handle holder : *holders) {
      addresses.at(count++) = reinterpret_cast<uintptr_t>(read_pointer(holder));
    }
  }
  return addresses;
}

Tensors moved(Tensors tensors, const Addresses& from, const Addresses& to) {
  size_t index = 0;
  uintptr_t shift = 0;
  const auto follow = [&](auto*& pointer, bool may_be_packed = false) {
    if (to[index] || !may_be_packed) shift = to[index] - from[index];
    ++index;
    using Pointer = std::remove_reference_t<decltype(pointer)>;
    if (pointer) pointer = reinterpret_cast<Pointer>(reinterpret_cast<uintptr_t>(pointer) + shift);
  };
  const auto follow_all = [&](auto*&... pointers) { (follow(pointers), ...); };

  // These bindings name every field, so that a new one cannot be forgotten.
  auto& [q, k, v, q_rows, kv_rows, bias, mask, packed_mask, slopes, sink, seed, pages] =
      tensors.inputs;
  auto& [out, lse, lse_residual, row_max] = tensors.outputs;
  auto& [dq, dk, dv, dbias, dsink] = tensors.gradients;
  follow(q.data);
  follow(k.data, true);
  follow(v.data, true);
  follow_all(bias.data, sink.data, mask.data, packed_mask.data, slopes.data, seed.data, pages.data);
  for (Rows* rows : {&q_rows, &kv_rows}) {
    auto& [cu_seqlens, starts, padding, offsets] = *rows;
    follow_all(cu_seqlens, starts, padding, offsets);
  }
  follow_all(out.data, lse.data, lse_residual.data, row_max.data);
  follow_all(tensors.dout.data, tensors.dlse.data, dq.data);
  follow(dk.data, true);
  follow(dv.data, true);
  follow_all(dbias.data, dsink.data);
  return tensors;
}

py::tuple allocate_all(const py::tuple& allocators) {
  py::tuple results(allocators.size());
  size_t index = 0;
  for (py::handle allocate : allocators) {
    results[index++] = allocate.is_none() ? py::object(py::none()) : allocate();
  }
  return results;
}

}  // namespace

py::cpp_function repeater(Launch launch, const Tensors& tensors, const py::tuple& given,
                          const py::tuple& results, py::tuple allocators) {
  return py::cpp_function([=, first = addresses_of(given, results)](const py::tuple& new_given) {
    py::tuple new_results = allocate_all(allocators);
    launch.run(moved(tensors, first, addresses_of(new_given, new_results)));
    return new_results;
  });
}

}  // namespace te_attn::bindings
