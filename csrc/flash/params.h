// The one argument of every flash kernel.
#pragma once

#include "common/arguments.h"
#include "common/packed_mask.h"
#include "common/ranges.h"
#include "flash/divisor.h"
#include "flash/features.h"
#include "flash/score_arguments.h"

namespace te_attn::flash {

// Scores stay in the unit of the raw product for as long as they can, so that scaling costs
// nothing.
struct ScoreConstants {
  static constexpr int kMostSlack = 15;  // in powers of two, so that a probability fits float16

  float cap_input;       // scale / softcap, or 0 with no softcap
  float product_weight;  // of the capped product, against a bias
  float factor;          // what the sum of the two must be multiplied by at once; nearly always 1
  float unit;            // what a finished score is worth
  float log2_unit, inverse_unit;
  float bias_scale;
  float max_slack;  // how far a score may pass the running maximum before that is raised
  uint32_t keep_threshold;
  float keep_rate, keep_scale;
  float gradient_scale;  // of dq and dk
};

// What a padding mask says of one batch entry.
struct PaddingSummary {
  Range real;
  int solid_from;  // every row from here to real.end is real
};

struct PaddingMap {
  PaddingSummary* summaries = nullptr;  // [batch]
  uint32_t* real_bits = nullptr;        // [batch, words]
  int words = 0;
};

// Where one side's sequences lie in scratch. Each starts at a multiple of a power of two.
struct ScratchRows {
  int alignment = 1;
  int64_t count = 0;

  static ScratchRows of(const Extent& extent, int batch, int alignment) {
    ScratchRows rows{alignment};
    rows.count = rows.first_of(extent, batch, extent.rows);
    return rows;
  }
  // `start` is the sequence's first row in a packed buffer.
  TE_HOST_DEVICE int64_t first_of(const Extent& extent, int batch, int start) const {
    return extent.packed ? aligned(start + int64_t{alignment - 1} * batch)
                         : int64_t{batch} * aligned(extent.rows);
  }
  template <typename Integer>
  TE_HOST_DEVICE Integer aligned(Integer row) const {
    return (row + alignment - 1) & -Integer{alignment};
  }
};

// What the backward keeps for each query, as [heads, rows]. The dq pass fills it, or else a kernel
// of its own. tile/statistics.cuh describes the two forms; a call has one of them.
struct QueryScratch {
  ScratchRows rows;
  float *base = nullptr, *shift = nullptr, *delta = nullptr;
  void* folded = nullptr;
};

// A float32 gradient to which several blocks contribute, as [heads, parts, rows, width]. It is kept
// as warps hold it: in a strip of 16 rows, lane l's elements 4i to 4i + 3 lie at 128i + 4l.
struct GradientSums {
  static constexpr int kStripRows = 16;

  float* values = nullptr;
  ScratchRows rows;
  int width = 0;
  int parts = 1;  // blocks add to a single part with atomics, or else each writes its own

  TE_HOST_DEVICE explicit operator bool() const { return values != nullptr; }
  TE_HOST_DEVICE float* strip_at(int part, int64_t row, int column = 0) const {
    return values + (part * rows.count + row) * width + kStripRows * column;
  }
  TE_HOST_DEVICE int64_t strip_number(int part, int64_t row) const {
    return (part * rows.count + row) / kStripRows;
  }
};

// How far a one-pass backward has got with dq. See sm90/dq_rounder.cuh.
struct DqProgress {
  int* finished_works = nullptr;  // [batch, key heads]
  bool* is_rounded = nullptr;     // for each strip of the sums
};

// Unnormalised results of each part of a split key range, as [storage row, head, split]. The maxima
// are in ScoreConstants::unit.
struct SplitScratch {
  float* out = nullptr;
  float* max = nullptr;
  float* sum = nullptr;
};

// One row tile of a batch whose lengths only the device knows.
struct alignas(16) ListedTile {
  int batch;
  int first, count;  // of its sequence's tiles in the list
  int section_heads;
};

// How a kernel's work is cut up and ordered. A work is a tile of rows of one head, whose columns
// are streamed past it. Rows are queries and columns keys, or the reverse if `transposed`.
struct Schedule {
  bool transposed = false;
  int tile_rows = 0;
  Divisor heads;           // works per row tile
  int heads_per_work = 1;  // query heads that a key tile visits in turn
  Divisor packed_heads;    // query heads that share one row tile
  Divisor splits;          // works that share one row tile's columns
  int cluster_size = 1;    // those works, if they join their own parts
  int max_works = 0;

  // Heads run in sections whose columns fit the L2 cache; inside one, long tiles come first. The
  // section with fewer heads comes first, since at the end nothing would run beside its long tiles.
  int cached_columns = 0, min_section_works = 0, sharing_heads = 1;
  bool last_tile_first = false, batch_fastest = false;

  // When all sequences are alike, a section may span batch entries.
  int tiles = 0;
  Divisor section_works, section_heads, first_section_heads;
  Divisor fastest_axis;  // the heads of a batch entry, or the reverse

  const int* order = nullptr;  // of a block mask's tiles; see tile/mask_order.cuh

  ListedTile* list = nullptr;  // when they are not
  int* listed = nullptr;       // the length of the list
  int* next_work =
      nullptr;  // a persistent kernel's counter; null if blocks take works at a fixed stride

  TE_HOST_DEVICE int section_heads_for(int all_heads, int row_tiles, int columns) const {
    const int fitting = cached_columns / larger(columns, 1) * sharing_heads;
    const int limit = larger(larger(fitting, 1), min_section_works / larger(row_tiles, 1));
    const int sections = ceil_div(all_heads, smaller(limit, all_heads));
    return round_up(ceil_div(all_heads, sections), sharing_heads);
  }
};

struct Params {
  Problem problem;
  Inputs inputs;
  Outputs outputs;
  Tensor dout, dlse;
  Gradients gradients;  // dbias may have several parts, and dsink has one for each query

  unsigned features = 0;
  Divisor group;  // query heads per key head
  Divisor page_size;
  bool stages_bias = false;
  int page_box_rows = 0;  // that TMA copies from a page at a time
  ScoreConstants constants;
  PaddingMap q_padding, kv_padding;
  PackedMask mask;
  QueryScratch queries;
  GradientSums dq_sums, dk_sums, dv_sums;
  float* dq_remainders = nullptr;  // of a precise backward in one pass, with the rows of dq_sums
  DqProgress dq_progress;
  SplitScratch parts;
  Schedule schedule;
  const ScoreArguments* score_on_host = nullptr;
#ifdef TE_ATTN_SCORE_FUNCTION  // so that no other kernel's launch carries it
  ScoreArguments score;
#endif

  // Whether all queries share one row of the bias. Only kRepeatedBiasRows are then staged.
  TE_HOST_DEVICE bool has_bias_by_key() const { return inputs.bias.stride[2] == 0; }
  // The 16-bit words in an element of the bias. A tile of it fills as many buffers.
  TE_HOST_DEVICE int bias_words() const { return problem.bias_dtype == DType::kFloat32 ? 2 : 1; }
};

// float32 needs no corrections.
inline bool is_precise(const Problem& problem) {
  return problem.precise && problem.dtype != DType::kFloat32;
}

constexpr int kRepeatedBiasRows = 8;  // the period of the swizzle

}  // namespace te_attn::flash
