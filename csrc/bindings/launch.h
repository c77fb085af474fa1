// Runs compiled kernels on a call's tensors as the caller stores them.
#pragma once

#include <functional>
#include <optional>

#include "bindings/casters.h"

namespace te_attn::bindings {

// A backend that runs from addresses. `run` is called without the GIL, and its last argument is a
// GPU's stream or the CPU's number of threads. Of an address, `workspace_bytes` may read only
// whether it is null, its remainder modulo 16, and whether k and v share it.
struct Kernels {
  std::function<size_t(const Problem&, const Tensors&)> workspace_bytes;
  std::function<void(const Problem&, const Tensors&, void* workspace, uintptr_t)> run;
};

// Where Python's table of operands puts those that the kernels know.
struct OperandSlots {
  // `table` maps each name to its place and rank, and `gradients` to its gradient's place.
  OperandSlots(const py::dict& table, const py::dict& gradients);

  struct Slot {
    int place, rank;
  };
  struct RowSlots {
    Slot cu_seqlens, starts, padding, offsets;
  };

  Slot q, k, v, bias, sink, mask, packed_mask, slopes, seed, page_table;
  Slot q_descale, k_descale, v_descale;
  Slot mask_blocks, mask_bits, mask_order;
  RowSlots q_rows, kv_rows;
  Slot dq, dk, dv, dbias, dsink;
  Slot captured[kMaxCaptured], dcaptured[kMaxCaptured];
};

// One problem on one backend. It reads sizes and strides afresh at each call, so unpacked keys may
// have another length than the problem's.
class Launch {
 public:
  // `allocate` takes a number of bytes and gives a tensor. `queue` gives the last argument of
  // `run`.
  Launch(Kernels kernels, const Problem& problem, const py::object& options,
         const OperandSlots& slots, py::object allocate, py::object queue);

  void forward(py::handle operands, py::handle results) const;
  void backward(py::handle operands, py::handle results, py::handle dout, py::handle dlse,
                py::handle gradients) const;

 private:
  class Items;
  struct Matrices {
    Tensor q, k, v;
  };

  Tensors read_forward(const Items& operands, const Items& results) const;
  Matrices read_matrices(py::handle q, py::handle k, py::handle v) const;
  Tensor read_matrix(py::handle stored, bool is_sequence_first, int part) const;
  Tensor read_merged_heads(py::handle stored) const;
  size_t workspace_bytes(const Problem& problem, const Tensors& tensors) const;
  void run(const Tensors& tensors) const;

  Kernels kernels_;
  Problem problem_;
  OperandSlots slots_;
  py::object allocate_, queue_;
  bool is_q_sequence_first_, is_kv_sequence_first_, are_heads_first_;
  int packed_count_, packed_axis_;  // how many of q, k and v one tensor holds, and on which axis

  struct Workspace {
    Tensors outline;
    size_t bytes;
  };
  mutable std::optional<Workspace> last_workspace_;  // guarded by the GIL
};

}  // namespace te_attn::bindings
