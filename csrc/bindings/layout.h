// Where a torch tensor's elements lie, learnt without libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

namespace te_attn::bindings {

namespace py = pybind11;

// Takes over the result of a call of Python's C API, which is null after an error.
inline py::object own(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// An attribute's name, interned once. Calling through it makes no bound method.
class Name {
 public:
  explicit Name(const char* text) : name_(PyUnicode_InternFromString(text)) {}

  py::object get(py::handle owner) const { return own(PyObject_GetAttr(owner.ptr(), name_)); }
  py::object call(py::handle owner) const {
    return own(PyObject_CallMethodNoArgs(owner.ptr(), name_));
  }

 private:
  PyObject* name_;
};

// Valid until the tensor changes. Throws for one with no storage or no strides.
class Layout {
 public:
  explicit Layout(py::handle tensor);
  Layout(const Layout&) = delete;

  void* data;
  bool is_cpu, is_cuda;
  int device;
  int64_t dtype;  // only to tell one from another
  int element_bytes, rank;
  const int64_t *sizes, *strides;

 private:
  void read_attributes(py::handle tensor);

  std::vector<int64_t> copied_;
};

// Null for None.
void* read_pointer(py::handle tensor);

}  // namespace te_attn::bindings
