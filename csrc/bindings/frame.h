// The tensors of one call, kept so that a later call of the same form gives only its addresses.
#pragma once

#include <array>

#include "bindings/casters.h"

namespace te_attn::bindings {

struct Tensors {
  Inputs inputs;
  Outputs outputs;
  Tensor dout, dlse;  // these and the gradients are for a backward
  Gradients gradients;
};

// `holders` are tuples of the tensors that those are views of: the inputs in the order of
// FLAT_NAMES in te_attn/_ops/layout.py, then the rest of Tensors. Packed keys or values have None
// there, and lie in the holder before them.
class Frame {
 public:
  Frame(const Tensors& tensors, py::handle holders) : tensors_(tensors), first_(holders) {}

  Tensors at(py::handle holders) const {
    const Addresses now(holders);
    Tensors moved = tensors_;
    size_t index = 0;
    uintptr_t shift = 0;
    const auto follow = [&](auto*& pointer, bool may_be_packed = false) {
      if (now.values[index] || !may_be_packed) shift = now.values[index] - first_.values[index];
      ++index;
      using Pointer = std::remove_reference_t<decltype(pointer)>;
      if (pointer)
        pointer = reinterpret_cast<Pointer>(reinterpret_cast<uintptr_t>(pointer) + shift);
    };
    const auto follow_all = [&](auto*&... pointers) { (follow(pointers), ...); };

    // These bindings name every field, so that a new one cannot be forgotten.
    auto& [q, k, v, q_rows, kv_rows, bias, mask, packed_mask, slopes, sink, seed, pages] =
        moved.inputs;
    auto& [out, lse, lse_residual, row_max] = moved.outputs;
    auto& [dq, dk, dv, dbias, dsink] = moved.gradients;
    follow(q.data);
    follow(k.data, true);
    follow(v.data, true);
    follow_all(bias.data, sink.data, mask.data, packed_mask.data, slopes.data, seed.data,
               pages.data);
    for (Rows* rows : {&q_rows, &kv_rows}) {
      auto& [cu_seqlens, starts, padding, offsets] = *rows;
      follow_all(cu_seqlens, starts, padding, offsets);
    }
    follow_all(out.data, lse.data, lse_residual.data, row_max.data);
    follow_all(moved.dout.data, moved.dlse.data, dq.data);
    follow(dk.data, true);
    follow(dv.data, true);
    follow_all(dbias.data, dsink.data);
    return moved;
  }

 private:
  struct Addresses {
    std::array<uintptr_t, 29> values{};
    size_t count = 0;

    explicit Addresses(py::handle holders) { add(holders); }

    void add(py::handle holder) {
      if (PyTuple_Check(holder.ptr())) {
        for (py::handle item : py::reinterpret_borrow<py::tuple>(holder)) add(item);
      } else {
        values.at(count++) = reinterpret_cast<uintptr_t>(read_pointer(holder));
      }
    }
  };

  Tensors tensors_;
  Addresses first_;
};

}  // namespace te_attn::bindings
