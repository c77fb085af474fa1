// Copies by the tensor memory accelerator. One lane issues each.
#pragma once

#include "flash/sm90/sync.cuh"
#include "flash/sm90/tensor_maps.h"
#include "flash/tile/shared_tile.cuh"
#include "flash/tile/work.cuh"

namespace te_attn::flash::sm90 {

// Some rows of one head of one sequence. Rows past its end, and columns past the head size, arrive
// as zeros and are never written.
class MappedRows {
 public:
  MappedRows() = default;
  TE_DEVICE MappedRows(const Tensor& tensor, const Side& side, int head, int row)
      : row_(kMappedRows - side.real.end + row),
        shift_(side.start + side.real.end),
        offset_(static_cast<uint64_t>(side.entry * tensor.stride[0] + head * tensor.stride[2]) /
                kOffsetElements) {}

  // Copies one box for each slab, to the tile's rows from `row` on. The caller tells the barrier
  // how many bytes to expect.
  template <typename Tile>
  TE_DEVICE void copy_to(Tile& tile, const CUtensorMap& map, Barrier& landed, int column = 0,
                         int row = 0) const {
    TE_UNROLL
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(
              tile.address() + slab * Tile::kSlabBytes + row * kSlabRowBytes),
          "l"(&map), "r"(column + slab * kSlabColumns), "r"(row_), "r"(shift_), "r"(offset_),
          "r"(kMappedRows), "r"(landed.address())
          : "memory");
    }
  }

  template <typename Tile>
  TE_DEVICE void start_storing(const Tile& tile, const CUtensorMap& map) const {
    TE_UNROLL
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      asm volatile(
          "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
          " [%1, {%2, %3, %4, %5, %6}], [%0];" ::"r"(tile.address() + slab * Tile::kSlabBytes),
          "l"(&map), "r"(slab * kSlabColumns), "r"(row_), "r"(shift_), "r"(offset_),
          "r"(kMappedRows)
          : "memory");
    }
  }

  template <int kColumns>
  TE_DEVICE void prefetch(const CUtensorMap& map) const {
    TE_UNROLL
    for (int column = 0; column < kColumns; column += kSlabColumns) {
      asm volatile(
          "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
          "r"(column), "r"(row_), "r"(shift_), "r"(offset_), "r"(kMappedRows));
    }
  }

 private:
  int row_, shift_, offset_;
};

TE_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <typename... Maps>
TE_DEVICE void prefetch_maps(const Maps&... maps) {
  for (const CUtensorMap* map : {&maps...}) asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// `column` counts 16 bits, whatever the bias's dtype.
template <typename Tile>
TE_DEVICE void copy_bias(Tile& tile, const CUtensorMap& map, int batch, int head, int query,
                         int column, Barrier& landed) {
  TE_UNROLL
  for (int slab = 0; slab < Tile::kSlabs; ++slab) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(tile.address() + slab * Tile::kSlabBytes),
        "l"(&map), "r"(column + slab * kSlabColumns), "r"(query), "r"(head), "r"(batch),
        "r"(landed.address())
        : "memory");
  }
}

TE_DEVICE void copy_bytes(void* target, const void* source, int bytes, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(landed.address())
      : "memory");
}

TE_DEVICE void start_adding_to_global(float* target, const void* source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
}

// Waits until this lane's stores and additions have left shared memory.
TE_DEVICE void await_departures() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Waits until those that have departed are in global memory.
TE_DEVICE void await_arrivals() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace te_attn::flash::sm90
