// The vectorised steps of attention on the CPU, as a table with one copy per instruction set.
//
// Scores are held as [key][lane], where a lane is one query of one head. A vector then spans
// queries, so the softmax needs no reduction across a vector.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/arguments.h"

namespace te_attn::flash_cpu {

constexpr int kTile = 64;          // most lanes, and most keys, in a tile of scores
constexpr int kWidestVector = 16;  // in floats; rows of scratch are padded to a multiple of it

// A [keys][kTile] tile whose first `lanes` columns count. The others may be read and overwritten.
struct Scores {
  float* data;
  int keys, lanes;
};

// result[rows][columns] = left[rows][depth] x right[depth][columns], on padded rows.
struct Product {
  int rows, columns, depth;
  const float* left;
  int left_row_stride, left_depth_stride;
  const float* right;
  int right_stride;
  float* result;
  int result_stride;
  bool accumulate = false;
  const float* rescale = nullptr;  // per row, for what `result` held before
};

// The running softmax of each lane.
struct SoftmaxState {
  float max[kTile], sum[kTile];
  float rescale[kTile];  // by how much the latest step shrank the earlier terms
};

// What the backward needs to know of each lane.
struct LaneStatistics {
  float lse[kTile], lse_residual[kTile];
  float delta[kTile];  // dout . out - dlse
};

struct LaneDropout {
  uint64_t seed;
  uint32_t threshold, batch;
  float kept_scale;
  uint32_t head[kTile], position[kTile];
};

struct TileMath {
  void (*load)(DType dtype, const void* source, int64_t stride, int count, float scale, float* row);
  void (*load_e4m3)(const void* source, int64_t stride, int count, float scale, float* row);
  void (*store)(DType dtype, const float* row, int count, float scale, void* destination);
  // Stores what `store` would round away from the row.
  void (*store_residual)(DType dtype, const float* row, int count, void* destination);
  void (*divide)(float* row, int count, float divisor);
  // columns[c][r] = rows[r][c], where `columns` has rows of kTile.
  void (*transpose)(const float* rows, int row_count, int stride, float* columns);
  float (*dot)(const float* left, const float* right, int count);
  void (*multiply)(const Product& product);
  // The dot products of [keys][stride] with [lanes][stride], for too few lanes to fill a vector.
  void (*multiply_thin)(const float* keys, const float* lanes, int stride, Scores result);

  void (*softcap)(Scores scores, float cap, float* derivative);
  void (*add)(Scores scores, const float* terms);
  void (*scale)(Scores scores, const float* factors);
  void (*add_alibi)(Scores scores, int first_key, const int* centre, const float* slope);
  void (*hide_outside)(Scores scores, int first_key, const int* begin, const int* end);
  void (*hide_where)(Scores scores, const float* hidden);
  void (*dropout_factors)(Scores factors, uint32_t first_position, const LaneDropout& dropout);

  // Each of these two turns scores into weights, in place.
  void (*softmax_step)(Scores scores, SoftmaxState& state);
  void (*probabilities)(Scores scores, const LaneStatistics& statistics);
  // Turns the gradient of the probabilities into that of the scores, in place.
  void (*softmax_backward)(Scores gradient, const float* probs, const LaneStatistics& statistics);
};

extern const TileMath kPortableMath, kAvx2Math, kAvx512Math;

// The names of the instruction sets that this processor runs, fastest first.
std::vector<std::string> instruction_sets();
const TileMath& tile_math(const std::string& instruction_set);

}  // namespace te_attn::flash_cpu
