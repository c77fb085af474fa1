#include "flash/cpu/tiles.h"

#include <algorithm>

#include "common/dropout.h"

namespace te_attn::flash_cpu {
namespace {

float* corner(Scores scores, Strip strip) {
  return scores.data + strip.keys.begin * kTile + strip.lanes.begin;
}

}  // namespace

void LaneVectors::prepare(const TileMath& math, int lanes) {
  if (lanes <= thin_lanes_) return;
  if (!has_columns_) columns_.assign_zeros(rows.stride());
  has_columns_ = true;
  math.transpose(rows[0], lanes, rows.stride(), columns_[0]);
}

void LaneVectors::dot_with(const TileMath& math, const float* keys, int depth, const Strips& strips,
                           Scores result) const {
  if (result.lanes <= thin_lanes_) return math.multiply_thin(keys, rows[0], rows.stride(), result);
  if (!strips.cover(result)) std::fill_n(result.data, result.keys * kTile, 0.f);
  for (const Strip& strip : strips) {
    // Short sums round less, and their operands stay in the first-level cache.
    for (int done = 0; done < depth; done += kTile) {
      math.multiply({size_of(strip.keys), size_of(strip.lanes), smaller(depth - done, kTile),
                     keys + strip.keys.begin * rows.stride() + done, rows.stride(), 1,
                     columns_[done] + strip.lanes.begin, kTile, corner(result, strip), kTile,
                     done > 0});
    }
  }
}

void QueryTile::load(const Call& call, Lanes source) {
  const Problem& problem = call.problem;
  const Inputs& inputs = call.inputs;
  const Sequence& sequence = call.sequences[source.batch];
  const Band band = sequence.keys_of_queries(problem);
  count = source.count();
  seen_by_any = band.seen_by_any(source.rows());
  seen_by_all = band.seen_by_all(source.rows());
  for (int half = 0; half * Strips::kHalf < count; ++half) {
    seen_by_half[half] =
        band.seen_by_any(source.part(source.begin + half * Strips::kHalf, Strips::kHalf).rows());
  }

  for (int index = 0; index < count; ++index) {
    lanes[index] = source[index];
    prefetch(call.stored_query(lanes[index]),
             call.bytes_of(call.has_e4m3_queries()) * problem.head_qk);
  }
  const float scale =
      problem.scale * descale_of(inputs.q_descale, source.batch, source.heads.begin / call.group());
  for (int index = 0; index < count; ++index) {
    const Lane lane = lanes[index];
    const Range seen = band.seen_by(lane.row);
    first_key[index] = seen.begin;
    end_key[index] = seen.end;
    centre[index] = lane.row + sequence.diagonal(problem);
    if (inputs.slopes) slope[index] = *inputs.slopes.at<float>(lane.batch, lane.head);
    dropout.head[index] = problem.head_offset + lane.head * problem.dropout_step;
    dropout.position[index] = sequence.q.position + lane.row;
    call.load_input(inputs.q, call.has_e4m3_queries(), call.stored_query(lane), scale,
                    queries.rows[index]);
    if (call.is_hole(lane)) retire(index);
  }
  queries.prepare(call.math, count);

  if (problem.dropout > 0) {
    dropout.seed = *inputs.seed.at<uint64_t>(0);
    dropout.threshold = keep_threshold(problem.dropout);
    dropout.batch = problem.batch_offset + source.batch * problem.dropout_step;
    dropout.kept_scale = problem.dropout < 1 ? 1 / (1 - problem.dropout) : 0;
  }
}

void QueryTile::retire(int lane) {
  first_key[lane] = end_key[lane] = 0;
  seen_by_all = {0, 0};
  std::fill_n(queries.rows[lane], queries.rows.stride(), 0.f);
}

Strips QueryTile::strips(Range keys) const {
  const auto seen_by = [&](int half) {
    const Range seen = seen_by_half[half].within(keys);
    return Range{seen.begin - keys.begin, seen.end - keys.begin};
  };
  Strips found;
  const int width = size_of(keys);
  if (count <= Strips::kHalf || size_of(seen_by(0)) + size_of(seen_by(1)) == 2 * width) {
    found.add({{0, count}, {0, width}});
  } else {
    found.add({{0, Strips::kHalf}, seen_by(0)});
    found.add({{Strips::kHalf, count}, seen_by(1)});
  }
  return found;
}

void KeyTile::load(const Call& call, int batch, int kv_head, Range keys) {
  first_ = keys.begin;
  const bool is_e4m3 = call.has_e4m3_keys();
  const auto load_rows = [&](const Tensor& tensor, const Tensor& descale, Scratch& rows) {
    const float scale = descale_of(descale, batch, kv_head);
    const void* sources[kTile];
    for (int key = keys.begin; key < keys.end; ++key) {
      sources[key - first_] = call.key_row(tensor, batch, key, kv_head);
      prefetch(sources[key - first_], call.bytes_of(is_e4m3) * tensor.size[3]);
    }
    for (int index = 0; index < size_of(keys); ++index) {
      if (call.is_hole(batch, first_ + index)) {
        std::fill_n(rows[index], rows.stride(), 0.f);
      } else {
        call.load_input(tensor, is_e4m3, sources[index], scale, rows[index]);
      }
    }
  };
  load_rows(call.inputs.k, call.inputs.k_descale, k_);
  load_rows(call.inputs.v, call.inputs.v_descale, v_);
}

void add_over_keys(const TileMath& math, Scores weights, const Strips& strips, const float* rows,
                   int width, Scratch& result, const float* rescale) {
  const int stride = result.stride();
  // A lane in no strip has met no new maximum, so it needs no rescale.
  for (const Strip& strip : strips) {
    math.multiply({size_of(strip.lanes), width, size_of(strip.keys), corner(weights, strip), 1,
                   kTile, rows + strip.keys.begin * stride, stride, result[strip.lanes.begin],
                   stride, true, rescale ? rescale + strip.lanes.begin : nullptr});
  }
}

void add_over_lanes(const TileMath& math, Scores weights, const Strips& strips, const Scratch& rows,
                    int width, float* result) {
  const int stride = rows.stride();
  for (const Strip& strip : strips) {
    math.multiply({size_of(strip.keys), width, size_of(strip.lanes), corner(weights, strip), kTile,
                   1, rows[strip.lanes.begin], stride, result + strip.keys.begin * stride, stride,
                   true});
  }
}

}  // namespace te_attn::flash_cpu
