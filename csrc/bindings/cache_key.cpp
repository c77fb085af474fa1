#include "bindings/cache_key.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace te_attn::bindings {
namespace {

constexpr int kDeepestNesting = 3;
constexpr int kKeys = 1, kValues = 2;  // places among the tensors

// On the stack, as every call fills two.
class Bytes {
 public:
  template <typename... Numbers>
  void add(Numbers... numbers) {
    (append(&numbers, sizeof numbers), ...);
  }
  void add_text(const char* text, size_t length) {
    add(length);
    append(text, length);
  }
  bool has_overflowed() const { return size_ > kCapacity; }
  py::bytes finish() const { return {data_, size_}; }

 private:
  static constexpr size_t kCapacity = 16384;

  void append(const void* source, size_t length) {
    if (size_ + length <= kCapacity) std::memcpy(data_ + size_, source, length);
    size_ += length;
  }

  size_t size_ = 0;
  char data_[kCapacity];
};

bool is_contiguous(const Layout& layout) {
  int64_t expected = 1;
  for (int axis = layout.rank; axis-- > 0; expected *= layout.sizes[axis]) {
    if (layout.sizes[axis] != 1 && layout.strides[axis] != expected) return false;
  }
  return true;
}

bool fits_storage(py::handle tensor, const Layout& layout) {
  static const Name storage("untyped_storage"), nbytes("nbytes"), offset("storage_offset");
  auto last = offset.call(tensor).cast<int64_t>();
  for (int axis = 0; axis < layout.rank; ++axis) {
    last += (layout.sizes[axis] - 1) * layout.strides[axis];
  }
  return last * layout.element_bytes < nbytes.call(storage.call(tensor)).cast<int64_t>();
}

class Key {
 public:
  Key(const KeyRules& rules, int key_axis) : rules_(rules), key_axis_(key_axis) {
    found_.append(py::none());
  }

  // These return false for what has no key.
  bool add_scalars(py::handle scalars) { return add_items(scalars, 0); }
  bool add_tensors(py::handle tensors) {
    takes_tensors_ = true;
    const bool has_key = add_items(tensors, 0);
    shared_.add(__builtin_clzll(key_length_ | 1));
    return has_key;
  }

  // By prefix, so that a new variable cannot be forgotten.
  void add_environment() {
    for (char** entry = environ; entry && *entry; ++entry) {
      const char* text = *entry;
      if ((text[0] == 'N' && !std::strncmp(text, "NVTE_", 5)) ||
          (text[0] == 'T' && !std::strncmp(text, "TE_ATTN_", 8))) {
        shared_.add_text(text, std::strlen(text));
      }
    }
  }

  bool has_overflowed() const { return shared_.has_overflowed() || strides_.has_overflowed(); }

  py::tuple finish(py::handle context) const {
    const py::tuple shared = py::make_tuple(context, shared_.finish());
    return py::make_tuple(py::make_tuple(shared, key_length_, strides_.finish()), found_);
  }

 private:
  enum Kind : char { kNone, kFalse, kTrue, kInteger, kReal, kText, kItems, kHolder };
  enum TensorKind : char { kSame = kHolder + 1, kNeedsGradient, kConstant, kTensor };
  static constexpr int64_t kKeyLength = -1;

  bool add_items(py::handle items, int depth) {
    if (depth > kDeepestNesting) return false;
    int place = 0;
    const auto add_item = [&](PyObject* item) {
      if (depth == 0) place_ = place++;
      return add_value(item, depth);
    };
    shared_.add(kItems, PyObject_Length(items.ptr()));
    if (PyDict_CheckExact(items.ptr())) {
      PyObject *name, *item;
      for (Py_ssize_t position = 0; PyDict_Next(items.ptr(), &position, &name, &item);) {
        shared_.add(PyObject_Hash(name));
        if (!add_item(item)) return false;
      }
      return true;
    }
    PyObject** const first = PySequence_Fast_ITEMS(items.ptr());
    return std::all_of(first, first + PySequence_Fast_GET_SIZE(items.ptr()), add_item);
  }

  bool add_value(PyObject* value, int depth) {
    if (value == Py_None) {
      shared_.add(kNone);
    } else if (PyBool_Check(value)) {
      shared_.add(value == Py_True ? kTrue : kFalse);
    } else if (PyLong_CheckExact(value)) {
      int overflow = 0;
      shared_.add(kInteger, PyLong_AsLongLongAndOverflow(value, &overflow));
      return !overflow;
    } else if (PyUnicode_CheckExact(value)) {
      if (!PyUnicode_IS_COMPACT_ASCII(value)) return false;
      shared_.add(kText);
      shared_.add_text(static_cast<const char*>(PyUnicode_DATA(value)),
                       PyUnicode_GET_LENGTH(value));
    } else if (is_tensor(value)) {
      return takes_tensors_ && add_tensor(value);
    } else if (PyTuple_Check(value) || PyList_Check(value)) {
      return add_items(value, depth + 1);
    } else if (PyFloat_Check(value)) {
      shared_.add(kReal, PyFloat_AS_DOUBLE(value));
    } else {
      const py::handle open =
          PyDict_GetItem(rules_.holders.ptr(), py::type::handle_of(value).ptr());
      shared_.add(kHolder, open.ptr());
      return open && add_items(open(py::handle(value)).cast<py::tuple>(), depth + 1);
    }
    return true;
  }

  bool is_tensor(py::handle value) const {
    const auto is_its_type = [&](py::handle type) { return type.is(py::type::handle_of(value)); };
    return std::any_of(rules_.tensor_types.begin(), rules_.tensor_types.end(), is_its_type);
  }

  bool add_tensor(py::handle tensor) {
    PyObject** const first = PySequence_Fast_ITEMS(found_.ptr());
    PyObject** const end = first + PyList_GET_SIZE(found_.ptr());
    if (PyObject** earlier = std::find(first, end, tensor.ptr()); earlier != end) {
      shared_.add(kSame, earlier - first);  // one tensor twice may mean more than two alike
      return true;
    }
    found_.append(tensor);
    const bool is_saved = place_ < rules_.saved_count;
    if (!is_saved && !add_flags(tensor)) return false;
    const Layout layout(tensor);
    if (!layout.data || !(layout.is_cpu || layout.is_cuda)) return false;
    add_layout(layout);
    return !is_saved || fits_storage(tensor, layout);
  }

  bool add_flags(py::handle tensor) {
    static const Name requires_grad("requires_grad");
    for (py::handle is_lazy : rules_.lazy_tests) {
      if (own(PyObject_CallOneArg(is_lazy.ptr(), tensor.ptr())).ptr() != Py_False) return false;
    }
    shared_.add(requires_grad.get(tensor).ptr() == Py_True ? kNeedsGradient : kConstant);
    return true;
  }

  void add_layout(const Layout& layout) {
    shared_.add(kTensor, layout.is_cuda, layout.device, layout.dtype, layout.rank,
                is_contiguous(layout));
    const int along_keys = place_ > kValues ? layout.rank - 1 : key_axis_;
    if (place_ == kKeys && key_axis_ < layout.rank) key_length_ = layout.sizes[key_axis_];
    for (int axis = 0; axis < layout.rank; ++axis) {
      const int64_t size = layout.sizes[axis];
      shared_.add(place_ >= kKeys && axis == along_keys && size == key_length_ ? kKeyLength : size);
      strides_.add(layout.strides[axis]);
    }
  }

  const KeyRules& rules_;
  const int key_axis_;
  bool takes_tensors_ = false;
  int place_ = 0;  // of the outermost item that is being added
  int64_t key_length_ = 0;
  Bytes shared_, strides_;
  py::list found_;
};

bool is_container(py::handle value) {
  return PyDict_CheckExact(value.ptr()) || PyTuple_Check(value.ptr()) || PyList_Check(value.ptr());
}

}  // namespace

py::cpp_function key_reader(const KeyRules& rules) {
  return py::cpp_function([=](py::handle context, py::handle scalars, py::handle tensors,
                              py::handle key_axis) -> py::tuple {
    if (!is_container(scalars) || !is_container(tensors)) {
      throw py::type_error("a key is made of tuples, lists and dicts");
    }
    Key key(rules, key_axis.cast<int>());
    try {
      if (key.add_scalars(scalars) && key.add_tensors(tensors)) {
        key.add_environment();
        if (!key.has_overflowed()) return key.finish(context);
      }
    } catch (py::error_already_set& error) {
      // Sparse, nested, batched and meta tensors.
      if (!error.matches(PyExc_RuntimeError) && !error.matches(PyExc_BufferError)) throw;
    }
    return py::make_tuple(py::make_tuple(py::none(), 0), py::none());
  });
}

}  // namespace te_attn::bindings
