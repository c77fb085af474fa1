// Reads torch tensors, and the named tuples that hold them, through their Python interface, so that
// the extension needs no libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <limits>

#include "common/arguments.h"

namespace te_attn::bindings {

namespace py = pybind11;

// An attribute's name, interned once. Calling through it makes no bound method.
class Name {
 public:
  explicit Name(const char* text) : name_(PyUnicode_InternFromString(text)) {}

  py::object get(py::handle owner) const { return own(PyObject_GetAttr(owner.ptr(), name_)); }
  py::object call(py::handle owner) const {
    return own(PyObject_CallMethodNoArgs(owner.ptr(), name_));
  }

 private:
  static py::object own(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  PyObject* name_;
};

inline void* read_pointer(py::handle tensor) {
  static const Name data_ptr("data_ptr");
  if (tensor.is_none()) return nullptr;
  return reinterpret_cast<void*>(data_ptr.call(tensor).cast<uintptr_t>());
}

inline void read(py::handle source, Tensor& tensor) {
  static const Name shape("shape"), stride("stride");
  if (source.is_none()) return;
  tensor.data = read_pointer(source);
  const py::tuple sizes = shape.get(source), strides = stride.call(source);
  if (sizes.size() > 4) throw py::value_error("a kernel takes tensors of at most 4 axes");
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const auto size = sizes[axis].cast<int64_t>();
    if (size > std::numeric_limits<int>::max()) throw py::value_error("an axis exceeds 2^31 - 1");
    tensor.size[axis] = static_cast<int>(size);
    tensor.stride[axis] = size == 1 ? 0 : strides[axis].cast<int64_t>();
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
              in.slopes, in.sink, in.seed, in.page_table);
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
