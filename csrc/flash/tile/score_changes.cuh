// Softcap, a score function, a bias tensor and ALiBi: each a pass over the fragment.
#pragma once

#include "flash/tile/score_tile.cuh"
#include "flash/tile/shared_tile.cuh"

namespace te_attn::flash {

// Reads a bias of any shape, strides and dtype from global memory.
template <typename Config>
struct GlobalBias {
  template <int kColumns>
  TE_DEVICE void add_to(const ScoreTile& tile, Fragment<kColumns>& scores) const {
    if (tile.params.problem.bias_dtype == DType::kFloat32) {
      add_as<float>(tile, scores);
    } else {
      add_as<typename Config::Element>(tile, scores);
    }
  }

  template <typename Bias, int kColumns>
  TE_DEVICE static void add_as(const ScoreTile& tile, Fragment<kColumns>& scores) {
    constexpr int kRowAxis = Config::kTransposed ? 3 : 2, kColumnAxis = 5 - kRowAxis;
    const Tensor& bias = tile.params.inputs.bias;
    const ScoreConstants& constants = tile.params.constants;
    const Bias* rows[2];
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      rows[half] = bias.at<Bias>(tile.work.batch, tile.rows.head[half]) +
                   smaller(tile.rows.index[half], bias.size[kRowAxis] - 1) * bias.stride[kRowAxis];
    }
    const int first = tile.column + lane_column(), last = bias.size[kColumnAxis] - 1;
    const uint32_t stride = bias.stride[kColumnAxis];
    scores.for_each([&](float& score, int half, int offset) {
      const uint32_t column = smaller(first + offset, last);
      const float value = static_cast<float>(rows[half][uint64_t{column} * stride]);
      score = fmaf(score, constants.product_weight, value);
    });
  }
};

// Adds a 16-bit bias in shared memory, as [queries, keys], for the warp whose rows start at `row`.
template <typename Config, typename Tile, int kColumns>
TE_DEVICE void add_shared_bias(const Params& params, const Tile& bias, int row,
                               Fragment<kColumns>& scores, int row_step = kSlabRowBytes) {
  constexpr bool kTransposed = Config::kTransposed;
  const auto add = [&](float& score, float value) {
    score = fmaf(score, params.constants.product_weight, value);
  };
  TE_UNROLL
  for (int column = 0; column < kColumns; column += 16) {
    uint32_t words[4];
    bias.template load_operand<kTransposed>(words, kTransposed ? column : row,
                                            kTransposed ? row : column, row_step);
    TE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack_pair<typename Config::Element>(words[i]);
      add(scores.value[column / 2 + 2 * i], pair.x);
      add(scores.value[column / 2 + 2 * i + 1], pair.y);
    }
  }
}

template <typename Config, int kColumns>
TE_DEVICE void add_alibi(const ScoreTile& tile, Fragment<kColumns>& scores) {
  float penalty[2], first_distance[2];
  TE_UNROLL
  for (int half = 0; half < 2; ++half) {
    penalty[half] = -tile.rows.slope[half] * tile.params.constants.inverse_unit;
    first_distance[half] = tile.column + lane_column() - tile.rows.index[half] - tile.work.diagonal;
  }
  scores.for_each([&](float& score, int half, int offset) {
    // Rows that are 8 apart share nearly all their distances, which the compiler sees if told so.
    const float distance = Config::kPass == Pass::kDecode ? first_distance[half] + offset
                                                          : first_distance[0] + (offset - 8 * half);
    score = fmaf(penalty[half], fabsf(distance), score);
  });
}

template <typename Config>
TE_DEVICE float capped(const Params& params, float product) {
  product *= params.constants.cap_input;
  return kIsFloat32<typename Config::Element> ? tanhf(product) : fast_tanh(product);
}

// Leaves tanh(scale * product / softcap), or the product with no softcap.
template <typename Config, int kColumns>
TE_DEVICE void cap_products(const Params& params, Fragment<kColumns>& products) {
  if (!Config::has(kSoftcap, params.features)) return;
  products.for_each([&](float& x, int, int) { x = capped<Config>(params, x); });
}

// Turns capped products into scores, in units of constants.unit.
template <typename Config, int kColumns, typename BiasSource>
TE_DEVICE void add_biases(const ScoreTile& tile, const BiasSource& bias,
                          Fragment<kColumns>& scores) {
  const Params& params = tile.params;
  if constexpr (Config::kHasFunction) Config::apply_function(tile, scores);
  if (Config::has(kBias, params.features)) bias.add_to(tile, scores);
  if (Config::kGeneral ? params.constants.factor != 1 : Config::may_have(kScaledBias)) {
    // Fused into a later subtraction, the product would not round alike in every pass.
    scores.for_each([&](float& x, int, int) { x = __fmul_rn(x, params.constants.factor); });
  }
  if (Config::has(kAlibi, params.features)) add_alibi<Config>(tile, scores);
}

}  // namespace te_attn::flash
