// Reads torch tensors, and the named tuples that hold them, into the kernels' arguments.
#pragma once

#include <limits>

#include "bindings/layout.h"
#include "common/arguments.h"

namespace te_attn::bindings {

inline void set_axis(Tensor& tensor, int axis, int64_t size, int64_t stride) {
  if (size > std::numeric_limits<int>::max()) throw py::value_error("an axis exceeds 2^31 - 1");
  tensor.size[axis] = static_cast<int>(size);
  tensor.stride[axis] = size == 1 ? 0 : stride;
}

inline void read(py::handle source, Tensor& tensor) {
  if (source.is_none()) return;
  const Layout layout(source);
  if (layout.rank > 4) throw py::value_error("a kernel takes tensors of at most 4 axes");
  tensor.data = layout.data;
  for (int axis = 0; axis < layout.rank; ++axis) {
    set_axis(tensor, axis, layout.sizes[axis], layout.strides[axis]);
  }
}

template <typename T>
void read(py::handle source, const T*& pointer) {
  pointer = static_cast<const T*>(read_pointer(source));
}

inline void read(py::handle source, Rows& rows);

template <typename... Fields>
void read_fields(py::handle source, Fields&... fields) {
  const auto tuple = source.cast<py::tuple>();
  if (tuple.size() != sizeof...(Fields)) {
    throw py::type_error("te_attn's extension does not match its Python code: rebuild it");
  }
  size_t index = 0;
  (read(PyTuple_GET_ITEM(tuple.ptr(), index++), fields), ...);
}

inline void read(py::handle source, Rows& rows) {
  read_fields(source, rows.cu_seqlens, rows.starts, rows.padding, rows.offsets);
}

inline void read(py::handle source, Inputs& in) {
  read_fields(source, in.q, in.k, in.v, in.q_rows, in.kv_rows, in.bias, in.mask, in.packed_mask,
              in.slopes, in.sink, in.seed, in.page_table, in.mask_blocks, in.mask_bits,
              in.mask_order);
}

inline void read(py::handle source, Outputs& outputs) {
  read_fields(source, outputs.out, outputs.lse, outputs.lse_residual, outputs.row_max);
}

inline void read(py::handle source, Gradients& grads) {
  read_fields(source, grads.dq, grads.dk, grads.dv, grads.dbias, grads.dsink);
}

template <typename T>
struct Caster {
  PYBIND11_TYPE_CASTER(T, py::detail::const_name("object"));
  bool load(py::handle source, bool) {
    read(source, value);
    return true;
  }
};

}  // namespace te_attn::bindings

namespace pybind11::detail {
template <>
struct type_caster<te_attn::Tensor> : te_attn::bindings::Caster<te_attn::Tensor> {};
template <>
struct type_caster<te_attn::Inputs> : te_attn::bindings::Caster<te_attn::Inputs> {};
template <>
struct type_caster<te_attn::Outputs> : te_attn::bindings::Caster<te_attn::Outputs> {};
template <>
struct type_caster<te_attn::Gradients> : te_attn::bindings::Caster<te_attn::Gradients> {};
}  // namespace pybind11::detail
