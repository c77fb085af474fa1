// One call's arguments, with each sequence's ranges worked out and the addresses of its rows.
#pragma once

#include <vector>

#include "common/ranges.h"
#include "flash/cpu/tile_math.h"

namespace te_attn::flash_cpu {

inline int size_of(Range range) { return larger(range.end - range.begin, 0); }

// `range`, widened to hold `other` unless that is empty.
inline Range spanning(Range range, Range other) {
  if (other.empty()) return range;
  return {smaller(range.begin, other.begin), larger(range.end, other.end)};
}

inline void* address(const Tensor& tensor, DType dtype, int i0, int i1, int i2, int i3 = 0) {
  if (dtype == DType::kFloat32) return tensor.at<float>(i0, i1, i2, i3);
  return tensor.at<uint16_t>(i0, i1, i2, i3);
}

// Rows lie too far apart for the processor to foresee the next one.
inline void prefetch(const void* row, int bytes) {
  for (int byte = 0; byte < bytes; byte += 64) {
    __builtin_prefetch(static_cast<const char*>(row) + byte, 0, 2);
  }
}

inline float descale_of(const Tensor& descale, int batch, int kv_head) {
  return descale ? *descale.at<float>(batch, kv_head) : 1;
}

// One query of one head.
struct Lane {
  int batch, row, head;
};

// Some of the queries of heads that share their keys. Lanes count through the heads of a row first,
// so that a single query under GQA still fills a vector, and reads each key once.
struct Lanes {
  int batch;
  Range heads;
  int64_t begin, end;

  static Lanes of_rows(int batch, Range heads, Range rows) {
    const int64_t first = int64_t{rows.begin} * size_of(heads);
    return {batch, heads, first, first + int64_t{size_of(rows)} * size_of(heads)};
  }
  Lane operator[](int index) const {
    const int64_t lane = begin + index, group = size_of(heads);
    return {batch, static_cast<int>(lane / group), heads.begin + static_cast<int>(lane % group)};
  }
  int count() const { return static_cast<int>(end - begin); }
  Range rows() const { return {(*this)[0].row, (*this)[count() - 1].row + 1}; }
  Lanes part(int64_t from, int most) const {
    return {batch, heads, from, smaller(from + most, end)};
  }
};

// The lanes that one thread holds at a time: each tile of keys is converted once for all of them.
constexpr int kBlockLanes = 8 * kTile;

struct Call {
  Call(const Problem& problem, const Inputs& inputs, const Outputs& outputs, const TileMath& math,
       int threads);

  const Problem& problem;
  const Inputs& inputs;
  const Outputs& outputs;
  const TileMath& math;
  const int threads;
  const int qk_stride, v_stride;  // of rows in scratch
  std::vector<Sequence> sequences;

  int group() const { return problem.heads / problem.kv_heads; }
  Lanes lanes_of(int batch, int kv_head) const {
    return Lanes::of_rows(batch, {kv_head * group(), (kv_head + 1) * group()},
                          sequences[batch].q.real);
  }
  // Every real query, in blocks small enough to keep all threads busy.
  std::vector<Lanes> query_blocks() const;

  bool is_hole(Lane lane) const { return hides(inputs.q_rows, problem.q, lane.batch, lane.row); }
  bool is_hole(int batch, int key) const { return hides(inputs.kv_rows, problem.kv, batch, key); }

  void* query_row(const Tensor& tensor, Lane lane) const {
    return address(tensor, problem.dtype, query_entry(lane), storage_row(lane), lane.head);
  }
  float& statistic(const Tensor& tensor, Lane lane) const {
    return *tensor.at<float>(query_entry(lane), lane.head, storage_row(lane));
  }
  void* key_row(const Tensor& tensor, int batch, int key, int kv_head) const;

  bool has_e4m3_queries() const { return problem.encoding == Encoding::kE4m3; }
  bool has_e4m3_keys() const { return problem.encoding != Encoding::kWide; }
  int bytes_of(bool is_e4m3) const { return is_e4m3 ? 1 : element_bytes(problem.dtype); }
  // A row of q, which `query_row` would take to have the output's dtype.
  const void* stored_query(Lane lane) const {
    return has_e4m3_queries()
               ? inputs.q.at<uint8_t>(query_entry(lane), storage_row(lane), lane.head)
               : query_row(inputs.q, lane);
  }
  void load_input(const Tensor& tensor, bool is_e4m3, const void* source, float scale,
                  float* row) const {
    if (is_e4m3) return math.load_e4m3(source, tensor.stride[3], tensor.size[3], scale, row);
    math.load(problem.dtype, source, tensor.stride[3], tensor.size[3], scale, row);
  }

  void load_query_row(const Tensor& tensor, Lane lane, float scale, float* row) const {
    math.load(problem.dtype, query_row(tensor, lane), tensor.stride[3], tensor.size[3], scale, row);
  }

 private:
  static bool hides(const Rows& rows, const Extent& extent, int batch, int row) {
    return rows.padding && rows.padding[int64_t{batch} * extent.rows + row];
  }
  int query_entry(Lane lane) const { return problem.q.packed ? 0 : lane.batch; }
  int storage_row(Lane lane) const { return sequences[lane.batch].q.start + lane.row; }
  Span real_span(const Extent& extent, const Rows& rows, int batch, int score_axis) const;
};

void forward(const Call& call);
void backward(const Call& call, const Tensor& dout, const Tensor& dlse, const Gradients& gradients);

}  // namespace te_attn::flash_cpu
