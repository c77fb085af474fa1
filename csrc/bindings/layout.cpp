#include "bindings/layout.h"

namespace te_attn::bindings {
namespace {

// What we use of the C interface of DLPack 1.x, which is ten times as fast as a tensor's
// attributes.
struct ExportedTensor {
  static constexpr int32_t kCpu = 1, kCuda = 2;

  char* data;
  int32_t device_kind, device, rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  int64_t *sizes, *strides;
  uint64_t byte_offset;
};

using Exporter = int (*)(PyObject* tensor, ExportedTensor* result);

struct ExchangeTable {
  uint32_t major_version, minor_version;
  void *older_table, *owning_functions[3];
  Exporter export_view;
};

// Null where torch is too old to offer one.
Exporter exporter_for(py::handle tensor) {
  static const Exporter exporter = [&]() -> Exporter {
    constexpr char kCapsuleName[] = "dlpack_exchange_api";
    const py::object capsule =
        py::getattr(py::type::handle_of(tensor), "__dlpack_c_exchange_api__", py::none());
    if (!PyCapsule_IsValid(capsule.ptr(), kCapsuleName)) return nullptr;
    const auto* table =
        static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
    return table->major_version == 1 ? table->export_view : nullptr;
  }();
  return exporter;
}

void* call_data_ptr(py::handle tensor) {
  static const Name data_ptr("data_ptr");
  return reinterpret_cast<void*>(data_ptr.call(tensor).cast<uintptr_t>());
}

}  // namespace

Layout::Layout(py::handle tensor) {
  const Exporter export_view = exporter_for(tensor);
  if (!export_view) {
    read_attributes(tensor);
    return;
  }
  ExportedTensor view;
  if (export_view(tensor.ptr(), &view) != 0) throw py::error_already_set();
  data = view.data + view.byte_offset;
  is_cpu = view.device_kind == view.kCpu, is_cuda = view.device_kind == view.kCuda;
  device = view.device, rank = view.rank;
  dtype = view.type_code | view.bits << 8 | int64_t{view.lanes} << 16;
  element_bytes = view.bits * view.lanes / 8;
  sizes = view.sizes, strides = view.strides;
}

void Layout::read_attributes(py::handle tensor) {
  static const Name cpu("is_cpu"), cuda("is_cuda"), get_device("get_device"), type("dtype"),
      itemsize("itemsize"), shape("shape"), stride("stride");
  data = call_data_ptr(tensor);
  is_cpu = cpu.get(tensor).cast<bool>(), is_cuda = cuda.get(tensor).cast<bool>();
  device = get_device.call(tensor).cast<int>();
  dtype = reinterpret_cast<intptr_t>(type.get(tensor).ptr());  // a singleton
  element_bytes = itemsize.get(tensor).cast<int>();
  for (const py::tuple numbers : {shape.get(tensor), stride.call(tensor)}) {
    for (py::handle number : numbers) copied_.push_back(number.cast<int64_t>());
  }
  rank = copied_.size() / 2;
  sizes = copied_.data(), strides = sizes + rank;
}

void* read_pointer(py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  return exporter_for(tensor) ? Layout(tensor).data : call_data_ptr(tensor);
}

}  // namespace te_attn::bindings
