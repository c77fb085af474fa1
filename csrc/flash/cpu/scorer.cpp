#include "flash/cpu/scorer.h"

#include <algorithm>

#include "common/packed_mask.h"

namespace te_attn::flash_cpu {
namespace {

Scratch tile_if(bool needed) { return Scratch(needed ? kTile : 0, kTile); }

}  // namespace

Scorer::Scorer(const Call& call)
    : call_(call),
      scores_(kTile, kTile),
      derivative_(tile_if(call.problem.softcap > 0)),
      factors_(tile_if(call.problem.dropout > 0)),
      by_lane_(tile_if(call.inputs.bias || call.inputs.mask || call.inputs.mask_blocks)),
      by_key_(by_lane_) {}

std::optional<Scores> Scorer::scores(const QueryTile& tile, const KeyTile& key_tile, Range keys) {
  const TileMath& math = call_.math;
  const Hidden hidden = call_.inputs.mask          ? hidden_by_mask(tile, keys)
                        : call_.inputs.mask_blocks ? hidden_by_blocks(tile, keys)
                                                   : Hidden::kNone;
  if (hidden == Hidden::kAll) return std::nullopt;

  const Scores scores{scores_[0], size_of(keys), tile.count};
  tile.queries.dot_with(math, key_tile.k(keys.begin), call_.problem.head_qk, tile.strips(keys),
                        scores);
  if (call_.problem.softcap > 0) math.softcap(scores, call_.problem.softcap, derivative_[0]);
  if (call_.inputs.bias) add_bias(tile, keys, scores);
  if (call_.inputs.slopes) math.add_alibi(scores, keys.begin, tile.centre, tile.slope);

  if (size_of(keys.within(tile.seen_by_all)) < scores.keys) {
    math.hide_outside(scores, keys.begin, tile.first_key, tile.end_key);
  }
  if (hidden == Hidden::kSome) apply_mask(tile, keys, scores);
  if (call_.inputs.kv_rows.padding) hide_padding(tile.lanes[0].batch, keys, scores);
  return scores;
}

const float* Scorer::softcap_derivative() const {
  return call_.problem.softcap > 0 ? derivative_[0] : nullptr;
}

const float* Scorer::dropout_factors(const QueryTile& tile, Range keys) {
  if (call_.problem.dropout == 0) return nullptr;
  const int position = call_.sequences[tile.lanes[0].batch].kv.position + keys.begin;
  call_.math.dropout_factors({factors_[0], size_of(keys), tile.count}, position, tile.dropout);
  return factors_[0];
}

const uint8_t* Scorer::mask_row(Lane lane, Range keys) const {
  return call_.inputs.mask.at<uint8_t>(lane.batch, lane.head, lane.row, keys.begin);
}

Scorer::Hidden Scorer::hidden_by_mask(const QueryTile& tile, Range keys) const {
  const int64_t stride = call_.inputs.mask.stride[3];
  uint8_t any = 0, all = 1;
  for (int lane = 0; lane < tile.count; ++lane) {
    const uint8_t* const row = mask_row(tile.lanes[lane], keys);
    for (int key = 0; key < size_of(keys); ++key) {
      any |= row[key * stride];
      all &= row[key * stride];
    }
    if (any && !all) return Hidden::kSome;
  }
  return any ? Hidden::kAll : Hidden::kNone;
}

Scorer::Hidden Scorer::hidden_by_blocks(const QueryTile& tile, Range keys) {
  constexpr int kBlock = PackedMask::kBlock;
  static_assert(kTile <= kBlock, "a tile's keys lie in two blocks at most");
  const PackedMask mask = PackedMask::of_block_mask(call_.inputs);
  const int skipped = keys.begin % kBlock;
  const uint64_t whole = ~uint64_t{0} >> (kBlock - size_of(keys));
  uint64_t any = 0, all = whole;
  for (int index = 0; index < tile.count; ++index) {
    const Lane lane = tile.lanes[index];
    const auto bits_around = [&](int key) {
      return mask.visible_in(mask.block_at(lane.batch, lane.head, lane.row, key), lane.row);
    };
    uint64_t visible = bits_around(keys.begin) >> skipped;
    if (skipped) visible |= bits_around(keys.end - 1) << (kBlock - skipped);
    visible_[index] = visible;
    any |= visible, all &= visible;
  }
  return all == whole ? Hidden::kNone : any & whole ? Hidden::kSome : Hidden::kAll;
}

void Scorer::apply_mask(const QueryTile& tile, Range keys, Scores scores) {
  const int64_t stride = call_.inputs.mask.stride[3];
  for (int lane = 0; lane < tile.count; ++lane) {
    float* const hidden = by_lane_[lane];
    if (call_.inputs.mask_blocks) {
      for (int key = 0; key < scores.keys; ++key) hidden[key] = !(visible_[lane] >> key & 1);
    } else {
      const uint8_t* const row = mask_row(tile.lanes[lane], keys);
      for (int key = 0; key < scores.keys; ++key) hidden[key] = row[key * stride];
    }
  }
  call_.math.transpose(by_lane_[0], tile.count, kTile, by_key_[0]);
  call_.math.hide_where(scores, by_key_[0]);
}

void Scorer::add_bias(const QueryTile& tile, Range keys, Scores scores) {
  const Tensor& bias = call_.inputs.bias;
  const DType dtype = call_.problem.bias_dtype;
  const void* sources[kTile];
  for (int index = 0; index < tile.count; ++index) {
    const Lane lane = tile.lanes[index];
    sources[index] = address(bias, dtype, lane.batch, lane.head, lane.row, keys.begin);
    prefetch(sources[index], element_bytes(dtype) * scores.keys);
  }
  for (int index = 0; index < tile.count; ++index) {
    call_.math.load(dtype, sources[index], bias.stride[3], scores.keys, call_.problem.bias_scale,
                    by_lane_[index]);
  }
  call_.math.transpose(by_lane_[0], tile.count, kTile, by_key_[0]);
  call_.math.add(scores, by_key_[0]);
}

void Scorer::hide_padding(int batch, Range keys, Scores scores) const {
  for (int key = 0; key < scores.keys; ++key) {
    if (call_.is_hole(batch, keys.begin + key)) {
      std::fill_n(scores.data + key * kTile, scores.lanes, -kInfinity);
    }
  }
}

}  // namespace te_attn::flash_cpu
