// A kernel with a traced score function in it. Only programs that NVRTC compiles include this.
#pragma once

#include "flash/tile/scatter_sums.cuh"
#include "flash/tile/score_changes.cuh"
#include "flash/tile/score_math.cuh"

namespace te_attn::flash {

// Has the tiles and the shared memory of `Model`, but exactly the call's features. Bit i of
// `kTrained` asks for the gradient of captured tensor i.
template <typename Model, typename Function, unsigned kFeatures, unsigned kTrained>
struct Scored : Model {
  static constexpr bool kHasFunction = true, kHoles = kFeatures & kMasks;

 private:
  // The softcap counts as the function's first step.
  static constexpr bool kCaps = kFeatures & kSoftcap;
  static constexpr Slope kSlope = kCaps ? Slope::kOfScore : Function::kSlope;
  // A slope that depends on the score is best applied before the probabilities take the scores'
  // registers. But anything that needs the gradient of the function's value must come after them.
  static constexpr bool kTakesSlopeFirst =
      kSlope == Slope::kOfScore && !kTrained && !Function::kHasOwnGradient;

 public:
  // The softcap's path through the backward is the one that takes a slope first.
  TE_HOST_DEVICE static constexpr bool may_have(Feature feature) {
    if (feature == kSoftcap) return kTakesSlopeFirst;
    return feature == kBias ? Model::may_have(kBias) : kFeatures & feature;
  }
  TE_HOST_DEVICE static constexpr bool has(Feature feature, unsigned) {
    return kFeatures & feature & ~kSoftcap;
  }

  template <int kColumns>
  TE_DEVICE static void apply_function(const ScoreTile& tile, Fragment<kColumns>& products) {
    products.for_each([&](float& x, int half, int offset) {
      x = evaluate(tile, x, position_of(tile, half, offset), 0).value;
    });
  }

  // For the path that takes the slope first. It may be NaN where a score is hidden.
  template <int kColumns>
  TE_DEVICE static void multiply_by_slope(const ScoreTile& tile, const Fragment<kColumns>& products,
                                          Fragment<kColumns>& grads) {
    grads.for_each([&](float& grad, int half, int offset) {
      const ScorePosition at = position_of(tile, half, offset);
      grad = evaluate(tile, products.at(half, offset), at, grad).score_gradient;
    });
  }

  // For the other path: turns the gradients of the function's values into those of its scores.
  template <int kColumns>
  TE_DEVICE static void backpropagate(const ScoreTile& tile, const Fragment<kColumns>& products,
                                      Fragment<kColumns>& grads) {
    if constexpr (kTrained != 0) {
      if (owns_scores()) add_captured_gradients<0>(tile, products, grads);
    }
    if constexpr (kSlope != Slope::kOne) {
      const ScoreConstants& constants = tile.params.constants;
      constexpr bool kRescales = Function::kHasOwnGradient && kFeatures & kDropout;
      grads.for_each([&](float& grad, int half, int offset) {
        const auto found =
            evaluate(tile, products.at(half, offset), position_of(tile, half, offset),
                     kRescales ? grad * constants.keep_scale : grad);
        if (grad != 0) grad = found.score_gradient * (kRescales ? constants.keep_rate : 1);
      });
    }
  }

 private:
  TE_DEVICE static auto evaluate(const ScoreTile& tile, float product, const ScorePosition& at,
                                 float gradient) {
    const ScoreArguments& arguments = tile.params.score;
    if (kCaps) product = capped<Model>(tile.params, product);
    const float scale = arguments.input_scale;
    const float score = Function::kIsExact ? unfused_product(product, scale) : product * scale;
    auto found = Function::evaluate(arguments, score, at, gradient);
    if (kCaps) found.score_gradient *= fmaf(-product, product, 1);
    return found;
  }

  TE_DEVICE static ScorePosition position_at(const ScoreTile& tile, int head, int row, int column) {
    const Problem& problem = tile.params.problem;
    row += tile.work.rows.position, column += tile.work.columns.position;
    const int query = Model::kTransposed ? column : row, key = Model::kTransposed ? row : column;
    return {tile.work.batch + problem.batch_offset, head + problem.head_offset, query, key,
            query - key};
  }

  TE_DEVICE static ScorePosition position_of(const ScoreTile& tile, int half, int offset) {
    const int first = tile.column + lane_column();
    const LaneRows& rows = tile.rows;
    ScorePosition at = position_at(tile, rows.head[half], rows.index[half], first + offset);
    if constexpr (Model::kPass != Pass::kDecode) {
      // Rows that are 8 apart share nearly all their distances, which the compiler sees if told so.
      at.distance = position_at(tile, 0, rows.index[0], first).distance +
                    (Model::kTransposed ? offset - 8 * half : 8 * half - offset);
    }
    return at;
  }

  // Where warps share out the head's columns, each of them has the same scores.
  TE_DEVICE static bool owns_scores() {
    if constexpr (requires { Model::slice(); }) return Model::slice() == 0;
    return true;
  }

  // In the one pass that makes dk, so rows are keys.
  template <int kLoad, int kColumns>
  TE_DEVICE static void add_captured_gradients(const ScoreTile& tile,
                                               const Fragment<kColumns>& products,
                                               const Fragment<kColumns>& grads) {
    if constexpr (kLoad < Function::kLoads) {
      if constexpr (kTrained >> Function::kSlots[kLoad] & 1) {
        add_gradient_of_load<kLoad>(tile, products, grads);
      }
      add_captured_gradients<kLoad + 1>(tile, products, grads);
    }
  }

  template <int kLoad, int kColumns>
  TE_DEVICE static void add_gradient_of_load(const ScoreTile& tile,
                                             const Fragment<kColumns>& products,
                                             Fragment<kColumns> terms) {
    constexpr IndexedBy kIndexedBy = Function::kIndexedBy[kLoad];
    constexpr int kSlot = Function::kSlots[kLoad];
    float* const sums = tile.params.score.gradients[kSlot];
    // Unless the pass also makes dq, nothing has masked the keys that are not real.
    const auto is_real = [&](int half) {
      return Model::kAlsoMakesDq || tile.work.rows.is_real<kHoles>(tile.rows.index[half]);
    };
    const bool counts[2] = {is_real(0), is_real(1)};
    terms.for_each([&](float& term, int half, int offset) {
      const float grad = kFeatures & kDropout ? term * tile.params.constants.keep_scale : term;
      const auto found =
          evaluate(tile, products.at(half, offset), position_of(tile, half, offset), grad);
      const bool is_safe = Function::kIsAdded[kLoad] || grad != 0;  // a hidden slope may be NaN
      term = counts[half] && is_safe ? found.load_gradients[kLoad] : 0;
      if (kIndexedBy == IndexedBy::kAnything)
        add_unless_zero(sums + found.load_places[kLoad], term);
    });

    const auto target_of = [&](int row, int column) {
      const ScorePosition at = position_at(
          tile, tile.rows.head[0], tile.rows.index[0] - lane_row() + row, tile.column + column);
      return sums + evaluate(tile, 0, at, 0).load_places[kLoad];
    };
    if constexpr (kIndexedBy == IndexedBy::kKey) scatter_by_row(terms, target_of);
    if constexpr (kIndexedBy == IndexedBy::kQuery) scatter_by_column(terms, target_of);
    if constexpr (kIndexedBy == IndexedBy::kDistance) scatter_by_diagonal(terms, target_of);
  }
};

}  // namespace te_attn::flash
