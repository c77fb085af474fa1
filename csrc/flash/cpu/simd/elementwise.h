// The steps between the matrix products: changes to the scores, dropout and the softmax.
#pragma once

#include "common/dropout.h"
#include "flash/cpu/simd/vector.h"

namespace te_attn::flash_cpu {
namespace {

// Replaces each vector of scores by change(vector, key, first lane).
template <typename Change>
inline void update(Scores scores, Change change) {
  for (int key = 0; key < scores.keys; ++key) {
    for (int lane = 0; lane < scores.lanes; lane += kWidth) {
      float* const place = scores.data + key * kTile + lane;
      write(place, change(floats(place), key, lane));
    }
  }
}

void softcap(Scores scores, float cap, float* derivative) {
  const float inverse = 1 / cap;
  update(scores, [=](Floats score, int key, int lane) {
    const Floats squashed = hyperbolic_tangent(score * inverse);
    write(derivative + key * kTile + lane, 1 - squashed * squashed);
    return squashed * cap;
  });
}

void add(Scores scores, const float* terms) {
  update(scores, [=](Floats score, int key, int lane) {
    return score + floats(terms + key * kTile + lane);
  });
}

void scale(Scores scores, const float* factors) {
  update(scores, [=](Floats score, int key, int lane) {
    return score * floats(factors + key * kTile + lane);
  });
}

void add_alibi(Scores scores, int first_key, const int* centre, const float* slope) {
  update(scores, [=](Floats score, int key, int lane) {
    const Ints distance = first_key + key - read<Ints>(centre + lane);
    return score - floats(slope + lane) * magnitude(__builtin_convertvector(distance, Floats));
  });
}

void hide_outside(Scores scores, int first_key, const int* begin, const int* end) {
  update(scores, [=](Floats score, int key, int lane) {
    const int index = first_key + key;
    const Ints sign = (index - read<Ints>(begin + lane)) | (read<Ints>(end + lane) - 1 - index);
    return sign < 0 ? splat(-kInfinity) : score;
  });
}

void hide_where(Scores scores, const float* hidden) {
  update(scores, [=](Floats score, int key, int lane) {
    return floats(hidden + key * kTile + lane) > 0 ? splat(-kInfinity) : score;
  });
}

// Flattened, so that no copy of the shared dropout code is emitted with this file's flags.
[[gnu::flatten]] void dropout_factors(Scores factors, uint32_t first_position,
                                      const LaneDropout& dropout) {
  // Any 16 aligned positions fall in the same four cells.
  uint32_t bits[4][kTile], cell_held[4] = {~0u, ~0u, ~0u, ~0u};
  const int lanes = (factors.lanes + kWidth - 1) / kWidth * kWidth;
  const Floats kept = splat(dropout.kept_scale);
  for (int key = 0; key < factors.keys; ++key) {
    const uint32_t cell = DropoutPattern::cell_of(first_position + key);
    uint32_t* const cell_bits = bits[cell % 4];
    if (cell_held[cell % 4] != cell) {
      cell_held[cell % 4] = cell;
      for (int lane = 0; lane < lanes; ++lane) {
        const DropoutPattern pattern{dropout.seed, dropout.threshold, dropout.batch,
                                     dropout.head[lane]};
        const uint32_t query = dropout.position[lane];
        cell_bits[lane] = pattern.cell_bits(pattern.cell_of(query), cell) >> pattern.slot_of(query);
      }
    }
    const uint32_t bit = 1u << 8 * DropoutPattern::slot_of(first_position + key);
    for (int lane = 0; lane < lanes; lane += kWidth) {
      write(factors.data + key * kTile + lane,
            (read<Words>(cell_bits + lane) & bit) != 0 ? kept : Floats{});
    }
  }
}

void softmax_step(Scores scores, SoftmaxState& state) {
  for (int lane = 0; lane < scores.lanes; lane += kWidth) {
    float* const column = scores.data + lane;
    const Floats old_max = floats(state.max + lane);
    Floats max = old_max;
    for (int key = 0; key < scores.keys; ++key) {
      const Floats score = floats(column + key * kTile);
      max = score > max ? score : max;
    }
    const Floats shift = max == -kInfinity ? Floats{} : max;
    Floats sum = {};
    for (int key = 0; key < scores.keys; ++key) {
      const Floats weight = exponential(floats(column + key * kTile) - shift);
      write(column + key * kTile, weight);
      sum += weight;
    }
    const Floats rescale = exponential(old_max - shift);
    write(state.max + lane, max);
    write(state.sum + lane, floats(state.sum + lane) * rescale + sum);
    write(state.rescale + lane, rescale);
  }
}

void probabilities(Scores scores, const LaneStatistics& statistics) {
  update(scores, [&](Floats score, int, int lane) {
    return exponential(score - floats(statistics.lse + lane) -
                       floats(statistics.lse_residual + lane));
  });
}

void softmax_backward(Scores gradient, const float* probs, const LaneStatistics& statistics) {
  update(gradient, [&](Floats dprob, int key, int lane) {
    return floats(probs + key * kTile + lane) * (dprob - floats(statistics.delta + lane));
  });
}

}  // namespace
}  // namespace te_attn::flash_cpu
