#include "bindings/form.h"

#include <algorithm>

namespace te_attn::bindings {
namespace {

constexpr uintptr_t kAlignment = 16;  // the widest that any kernel depends on

class Form {
 public:
  Form(const py::tuple& tensor_types, bool reads_flags)
      : tensor_types_(tensor_types), reads_flags_(reads_flags) {
    words_.reserve(120);
  }

  // These return false for what has no form.
  bool add_all(const py::tuple& values) {
    PyObject** const first = PySequence_Fast_ITEMS(values.ptr());
    for (PyObject** item = first; item != first + values.size(); ++item) {
      if (*item == Py_None) {
        add(kNone);
      } else if (PyLong_CheckExact(*item)) {
        int overflow = 0;
        add(kInteger, PyLong_AsLongLongAndOverflow(*item, &overflow));
        if (overflow) return false;
      } else if (PyObject** earlier = std::find(first, item, *item); earlier != item) {
        add(kSameAs, earlier - first);  // checks may treat it otherwise than two alike
      } else if (!add_tensor(*item)) {
        return false;
      }
    }
    return true;
  }

  template <typename... Numbers>
  void add(Numbers... numbers) {
    (words_.push_back(numbers), ...);
  }

  bool is_on_gpu() const { return is_on_gpu_; }
  py::bytes bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int64_t)};
  }

 private:
  enum Kind { kNone, kInteger, kSameAs, kTensor };

  bool add_tensor(py::handle tensor) {
    const auto is_its_type = [&](py::handle type) { return type.is(py::type::handle_of(tensor)); };
    if (std::none_of(tensor_types_.begin(), tensor_types_.end(), is_its_type)) return false;
    const Layout layout(tensor);
    if (!layout.data || !(layout.is_cpu || layout.is_cuda)) return false;
    is_on_gpu_ |= layout.is_cuda;
    const uintptr_t misalignment = reinterpret_cast<uintptr_t>(layout.data) % kAlignment;
    add(kTensor, layout.is_cuda, layout.device, layout.dtype, misalignment, layout.rank);
    for (int axis = 0; axis < layout.rank; ++axis) add(layout.sizes[axis], layout.strides[axis]);
    return !reads_flags_ || add_flags(tensor);
  }

  bool add_flags(py::handle tensor) {
    static const Name requires_grad("requires_grad"), is_neg("is_neg"), is_zero("_is_zerotensor");
    add(requires_grad.get(tensor).ptr() == Py_True);
    return is_neg.call(tensor).ptr() == Py_False && is_zero.call(tensor).ptr() == Py_False;
  }

  const py::tuple& tensor_types_;
  const bool reads_flags_;
  bool is_on_gpu_ = false;
  std::vector<int64_t> words_;
};

}  // namespace

py::cpp_function form_reader(py::tuple tensor_types, py::object current_device, bool reads_flags) {
  return py::cpp_function([=](const py::tuple& values) -> py::object {
    Form form(tensor_types, reads_flags);
    try {
      if (!form.add_all(values)) return py::none();
    } catch (py::error_already_set& error) {
      // Sparse, nested, batched and meta tensors.
      if (!error.matches(PyExc_RuntimeError) && !error.matches(PyExc_BufferError)) throw;
      return py::none();
    }
    if (form.is_on_gpu()) form.add(current_device().cast<int>());
    return form.bytes();
  });
}

}  // namespace te_attn::bindings
