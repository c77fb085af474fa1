#include "bindings/form.h"

#include <algorithm>
#include <vector>

namespace te_attn::bindings {
namespace {

constexpr uintptr_t kAlignment = 16;  // the widest that any kernel depends on

enum Kind : int64_t { kNone, kInteger, kTensor, kSameAs };

using Words = std::vector<int64_t>;

bool is_true(const py::object& flag) { return flag.ptr() == Py_True; }

void add_integers(Words& words, const py::object& tuple) {
  words.push_back(PyTuple_GET_SIZE(tuple.ptr()));
  for (py::handle item : py::reinterpret_borrow<py::tuple>(tuple)) {
    words.push_back(PyLong_AsLongLong(item.ptr()));
  }
}

bool add_tensor(Words& words, py::handle tensor) {
  static const Name shape("shape"), stride("stride"), dtype("dtype"), get_device("get_device"),
      is_cuda("is_cuda"), is_cpu("is_cpu"), requires_grad("requires_grad"), is_neg("is_neg"),
      is_zero("_is_zerotensor");
  const auto address = reinterpret_cast<uintptr_t>(read_pointer(tensor));
  if (!address || is_true(is_neg.call(tensor)) || is_true(is_zero.call(tensor))) return false;
  if (!is_true(is_cuda.get(tensor)) && !is_true(is_cpu.get(tensor))) return false;
  words.insert(words.end(), {kTensor, static_cast<int64_t>(address % kAlignment),
                             reinterpret_cast<intptr_t>(dtype.get(tensor).ptr()),  // a singleton
                             PyLong_AsLong(get_device.call(tensor).ptr()),
                             is_true(requires_grad.get(tensor))});
  add_integers(words, shape.get(tensor));
  add_integers(words, stride.call(tensor));
  return true;
}

bool add_value(Words& words, py::handle value, const py::tuple& types) {
  if (value.is_none()) {
    words.push_back(kNone);
    return true;
  }
  if (PyLong_CheckExact(value.ptr())) {
    int overflow = 0;
    words.insert(words.end(), {kInteger, PyLong_AsLongLongAndOverflow(value.ptr(), &overflow)});
    return !overflow;
  }
  const py::handle type = py::type::handle_of(value);
  const auto is_its_type = [&](py::handle allowed) { return allowed.is(type); };
  return std::any_of(types.begin(), types.end(), is_its_type) && add_tensor(words, value);
}

}  // namespace

py::object form_of(const py::tuple& values, const py::tuple& tensor_types) {
  Words words;
  words.reserve(120);
  PyObject** const first = PySequence_Fast_ITEMS(values.ptr());
  try {
    for (PyObject** item = first; item != first + values.size(); ++item) {
      // Checks may treat one tensor given twice otherwise than two alike.
      const bool may_recur = *item != Py_None && !PyLong_CheckExact(*item);
      PyObject** const earlier = may_recur ? std::find(first, item, *item) : item;
      if (earlier != item) {
        words.insert(words.end(), {kSameAs, earlier - first});
      } else if (!add_value(words, *item, tensor_types)) {
        return py::none();
      }
    }
  } catch (py::error_already_set& error) {
    // Sparse, nested and batched tensors have no address, or no strides.
    if (!error.matches(PyExc_RuntimeError)) throw;
    return py::none();
  }
  return py::bytes(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
}

}  // namespace te_attn::bindings
