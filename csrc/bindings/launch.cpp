#include "bindings/launch.h"

#include <cstring>
#include <string>
#include <type_traits>
#include <utility>

namespace te_attn::bindings {
namespace {

constexpr int kWhole = -1;

// With axes of size 1 put in front, to make `rank` in all. Axis `skipped` is left out.
Tensor view_of(const Layout& layout, int rank, int skipped = kWhole) {
  int target = rank - layout.rank + (skipped != kWhole);
  if (target < 0) throw py::value_error("a kernel was given a tensor with too many axes");
  Tensor tensor;
  tensor.data = layout.data;
  for (int axis = 0; axis < layout.rank; ++axis) {
    if (axis != skipped) set_axis(tensor, target++, layout.sizes[axis], layout.strides[axis]);
  }
  return tensor;
}

Tensor view_of(py::handle source, int rank) {
  return source.is_none() ? Tensor{} : view_of(Layout(source), rank);
}

Tensor swapped(Tensor matrix, int one, int other) {
  std::swap(matrix.size[one], matrix.size[other]);
  std::swap(matrix.stride[one], matrix.stride[other]);
  return matrix;
}

Tensor batch_first(const Tensor& matrix, bool is_sequence_first) {
  return is_sequence_first ? swapped(matrix, 0, 1) : matrix;
}

template <typename Element>
void keep_only_alignment(Element*& address, uintptr_t base = 16) {
  if (address)
    address = reinterpret_cast<Element*>(base + reinterpret_cast<uintptr_t>(address) % 16);
}
void keep_only_alignment(Tensor& tensor) { keep_only_alignment(tensor.data); }

// The tensors, with only as much of their addresses as a workspace's size may depend on. An address
// that is not listed here stays whole, which costs only time.
Tensors outline_of(Tensors tensors) {
  const auto blur = [](auto&... each) { (keep_only_alignment(each), ...); };
  auto& [inputs, outputs, dout, dlse, gradients, captured] = tensors;
  keep_only_alignment(inputs.v.data, inputs.v.data == inputs.k.data ? 16 : 32);
  blur(inputs.q, inputs.k, inputs.bias, inputs.mask, inputs.packed_mask, inputs.slopes, inputs.sink,
       inputs.seed, inputs.page_table, inputs.q_descale, inputs.k_descale, inputs.v_descale,
       inputs.mask_blocks, inputs.mask_bits, inputs.mask_order);
  for (Rows* rows : {&inputs.q_rows, &inputs.kv_rows}) {
    blur(rows->cu_seqlens, rows->starts, rows->padding, rows->offsets);
  }
  blur(outputs.out, outputs.lse, outputs.lse_residual, outputs.row_max, outputs.out_residual);
  blur(dout, dlse, gradients.dq, gradients.dk, gradients.dv, gradients.dbias, gradients.dsink);
  for (int index = 0; index < kMaxCaptured; ++index) {
    blur(captured.values[index], captured.gradients[index]);
  }
  return tensors;
}

}  // namespace

OperandSlots::OperandSlots(const py::dict& table, const py::dict& gradients) {
  const auto slot = [&](const std::string& name) {
    const auto [place, rank] = table[name.c_str()].cast<std::pair<int, int>>();
    return Slot{place, rank};
  };
  const auto rows = [&](const std::string& side) {
    return RowSlots{slot(side + "_cu_seqlens"), slot(side + "_starts"), slot(side + "_padding"),
                    slot(side + "_offsets")};
  };
  const auto gradient = [&](const char* name) {
    return Slot{gradients[name].cast<int>(), slot(name).rank};
  };
  q = slot("q"), k = slot("k"), v = slot("v");
  bias = slot("bias"), sink = slot("sink"), slopes = slot("slopes");
  mask = slot("mask"), packed_mask = slot("packed_mask");
  mask_blocks = slot("mask_blocks"), mask_bits = slot("mask_bits"), mask_order = slot("mask_order");
  seed = slot("seed"), page_table = slot("page_table");
  q_descale = slot("q_descale"), k_descale = slot("k_descale"), v_descale = slot("v_descale");
  q_rows = rows("q"), kv_rows = rows("kv");
  dq = gradient("q"), dk = gradient("k"), dv = gradient("v");
  dbias = gradient("bias"), dsink = gradient("sink");
  for (int index = 0; index < kMaxCaptured; ++index) {
    const std::string name = "captured_" + std::to_string(index);
    captured[index] = slot(name), dcaptured[index] = gradient(name.c_str());
  }
}

// A Python tuple or list of tensors and Nones.
class Launch::Items {
 public:
  explicit Items(py::handle sequence)
      : items_(own(PySequence_Fast(sequence.ptr(), "a launch takes sequences of tensors"))) {}

  py::handle operator[](int place) const {
    if (place >= PySequence_Fast_GET_SIZE(items_.ptr())) throw py::index_error("too few tensors");
    return PySequence_Fast_GET_ITEM(items_.ptr(), place);
  }
  py::handle operator[](OperandSlots::Slot slot) const { return (*this)[slot.place]; }

  Tensor view(OperandSlots::Slot slot) const { return view_of((*this)[slot], slot.rank); }

  Rows rows(const OperandSlots::RowSlots& slots) const {
    Rows rows;
    read((*this)[slots.cu_seqlens], rows.cu_seqlens);
    read((*this)[slots.starts], rows.starts);
    read((*this)[slots.padding], rows.padding);
    read((*this)[slots.offsets], rows.offsets);
    return rows;
  }

 private:
  py::object items_;
};

Launch::Launch(Kernels kernels, const Problem& problem, const py::object& options,
               const OperandSlots& slots, py::object allocate, py::object queue)
    : kernels_(std::move(kernels)),
      problem_(problem),
      slots_(slots),
      allocate_(std::move(allocate)),
      queue_(std::move(queue)),
      is_q_sequence_first_(options.attr("q_format").cast<std::string>() == "sbhd"),
      is_kv_sequence_first_(options.attr("kv_format").cast<std::string>() == "sbhd"),
      are_heads_first_(options.attr("heads_first").cast<bool>()),
      packed_count_(py::len(options.attr("packing"))),  // "qkv", "kv" or ""
      packed_axis_(options.attr("packed_axis").cast<int>()) {}

void Launch::forward(py::handle operands, py::handle results) const {
  run(read_forward(Items(operands), Items(results)));
}

void Launch::backward(py::handle operands, py::handle results, py::handle dout, py::handle dlse,
                      py::handle gradients) const {
  Tensors tensors = read_forward(Items(operands), Items(results));
  tensors.dout = read_merged_heads(dout);
  tensors.dlse = view_of(dlse, 3);
  const Items given(gradients);
  const auto [dq, dk, dv] = read_matrices(given[slots_.dq], given[slots_.dk], given[slots_.dv]);
  tensors.gradients = {dq, dk, dv, given.view(slots_.dbias), given.view(slots_.dsink)};
  for (int index = 0; index < kMaxCaptured; ++index) {
    tensors.captured.gradients[index] = read_pointer(given[slots_.dcaptured[index]]);
  }
  run(tensors);
}

Tensors Launch::read_forward(const Items& operands, const Items& results) const {
  const auto [q, k, v] = read_matrices(operands[slots_.q], operands[slots_.k], operands[slots_.v]);
  Tensors tensors;
  Inputs& inputs = tensors.inputs;
  inputs.q = q, inputs.k = k, inputs.v = v;
  inputs.q_rows = operands.rows(slots_.q_rows);
  inputs.kv_rows = operands.rows(slots_.kv_rows);
  inputs.bias = operands.view(slots_.bias);
  inputs.mask = operands.view(slots_.mask);
  inputs.packed_mask = operands.view(slots_.packed_mask);
  inputs.mask_blocks = operands.view(slots_.mask_blocks);
  inputs.mask_bits = operands.view(slots_.mask_bits);
  inputs.mask_order = operands.view(slots_.mask_order);
  inputs.slopes = operands.view(slots_.slopes);
  inputs.sink = operands.view(slots_.sink);
  inputs.seed = operands.view(slots_.seed);
  inputs.page_table = operands.view(slots_.page_table);
  inputs.q_descale = operands.view(slots_.q_descale);
  inputs.k_descale = operands.view(slots_.k_descale);
  inputs.v_descale = operands.view(slots_.v_descale);
  for (int index = 0; index < kMaxCaptured; ++index) {
    tensors.captured.values[index] = operands.view(slots_.captured[index]);
  }
  tensors.outputs = {read_merged_heads(results[0]), view_of(results[1], 3), view_of(results[2], 3),
                     view_of(results[3], 3), read_merged_heads(results[4])};
  return tensors;
}

Launch::Matrices Launch::read_matrices(py::handle q, py::handle k, py::handle v) const {
  const bool q_first = is_q_sequence_first_, kv_first = is_kv_sequence_first_;
  if (packed_count_ == 3) {
    return {read_matrix(q, q_first, 0), read_matrix(q, q_first, 1), read_matrix(q, q_first, 2)};
  }
  const Tensor queries = read_matrix(q, q_first, kWhole);
  if (packed_count_ == 2)
    return {queries, read_matrix(k, kv_first, 0), read_matrix(k, kv_first, 1)};
  return {queries, read_matrix(k, kv_first, kWhole), read_matrix(v, kv_first, kWhole)};
}

Tensor Launch::read_matrix(py::handle stored, bool is_sequence_first, int part) const {
  const Layout layout(stored);
  if (are_heads_first_) return swapped(view_of(layout, 4), 1, 2);
  if (part == kWhole) return batch_first(view_of(layout, 4), is_sequence_first);
  const int axis = layout.rank + packed_axis_;
  Tensor matrix = view_of(layout, 4, axis);
  const int bytes = problem_.encoding == Encoding::kWide ? element_bytes(problem_.dtype) : 1;
  const int64_t offset = part * layout.strides[axis] * bytes;
  matrix.data = static_cast<char*>(matrix.data) + offset;
  return batch_first(matrix, is_sequence_first);
}

Tensor Launch::read_merged_heads(py::handle stored) const {
  if (stored.is_none()) return {};
  Tensor matrix = view_of(stored, 3);
  const int64_t step = matrix.stride[2];
  set_axis(matrix, 2, problem_.heads, step * problem_.head_v);
  set_axis(matrix, 3, problem_.head_v, step);
  return batch_first(matrix, is_q_sequence_first_);
}

// Working it out takes nearly as long as planning the launches, and it seldom changes.
size_t Launch::workspace_bytes(const Problem& problem, const Tensors& tensors) const {
  static_assert(std::has_unique_object_representations_v<Tensors>);
  const Tensors outline = outline_of(tensors);
  if (!last_workspace_ || std::memcmp(&last_workspace_->outline, &outline, sizeof outline) != 0) {
    last_workspace_ = {outline, kernels_.workspace_bytes(problem, tensors)};
  }
  return last_workspace_->bytes;
}

void Launch::run(const Tensors& tensors) const {
  Problem problem = problem_;
  if (!problem.kv.packed && !tensors.inputs.page_table) {
    problem.kv.rows = problem.kv.max_length = tensors.inputs.k.size[1];
  }
  const size_t bytes = workspace_bytes(problem, tensors);
  const py::object workspace = bytes ? allocate_(bytes) : py::object(py::none());
  void* const address = read_pointer(workspace);
  const auto queue = own(PyObject_CallNoArgs(queue_.ptr())).cast<uintptr_t>();
  const py::gil_scoped_release unlocked;  // a launch blocks while a GPU's queue is full
  kernels_.run(problem, tensors, address, queue);
}

}  // namespace te_attn::bindings
