// The step between the matrix products (scale, bias, mask, softmax, dropout) and its backward.
//
// Each row is served by a team of lanes: a warp on the GPU, a single lane on the CPU.
#pragma once

#include <cmath>

#include "common/dropout.h"
#include "common/packed_mask.h"
#include "common/ranges.h"

namespace te_attn::unfused {

// Scores are contiguous [tiles, heads, rows, keys]. A tile is a run of one sequence's queries.
struct Block {
  int tiles = 0, rows = 0, keys = 0, first_key = 0;
  int first_sequence = 0, first_row = 0;  // tile n belongs to sequence first_sequence + n, unless
  const int* placement = nullptr;         // this [tiles, 2] lists each one's sequence and first row
  const Sequence* sequences = nullptr;
};

// `Real` is the type of the statistics, `Operand` what the next matrix product reads.
struct Step {
  Problem problem;
  Inputs inputs;
  Outputs outputs;
  Block block;
  DType operand_dtype = DType::kFloat32;
  void* scores = nullptr;  // Real: q.k; the forward overwrites it
  void* probs = nullptr;   // Operand: receives the probabilities after dropout

  bool is_backward = false;
  Tensor dlse;
  void* dprobs = nullptr;   // Real: dout.v; receives the gradient of the biased scores
  void* dscores = nullptr;  // Operand: receives the gradient of q.k
  void* delta = nullptr;    // Real [tiles, heads, rows]: dout.out; receives the sink's gradient

  TE_HOST_DEVICE int64_t row_count() const {
    return int64_t{block.tiles} * problem.heads * block.rows;
  }
};

template <typename Lanes>
TE_HOST_DEVICE Span measure_span(const Extent& extent, const Rows& rows, int batch, Lanes lanes) {
  Span span = span_of(extent, rows, batch);
  if (!rows.padding) return span;
  const bool* hidden = rows.padding + int64_t{batch} * extent.rows;
  int end = 0;
  for (int row = lanes.index(); row < extent.rows; row += Lanes::kCount) {
    if (!hidden[row]) end = row + 1;
  }
  span.real.end = lanes.max(end);
  return span;
}

template <typename Lanes>
TE_HOST_DEVICE void measure_sequence(const Problem& problem, const Inputs& inputs, int batch,
                                     Sequence* sequences, Lanes lanes) {
  const Sequence sequence{measure_span(problem.q, inputs.q_rows, batch, lanes),
                          measure_span(problem.kv, inputs.kv_rows, batch, lanes)};
  if (lanes.index() == 0) sequences[batch] = sequence;
}

// One query of one head, and what it makes of each of the block's keys.
template <typename Real, typename Lanes>
class Row {
 public:
  static constexpr Real kHidden = -kInfinity;

  TE_HOST_DEVICE Row(const Step& step, int64_t index) : step_(step) {
    const Block& block = step.block;
    const int tile = static_cast<int>(index / block.rows / step.problem.heads);
    head_ = static_cast<int>(index / block.rows % step.problem.heads);
    batch_ = block.placement ? block.placement[2 * tile] : block.first_sequence + tile;
    query_ = block.placement ? block.placement[2 * tile + 1] : block.first_row;
    query_ += static_cast<int>(index % block.rows);
    sequence_ = block.sequences[batch_];
    is_real_ = sequence_.q.real.contains(query_) &&
               !is_padding(step.inputs.q_rows, step.problem.q, query_);
    visible_ = is_real_ ? sequence_.keys_of_queries(step.problem).seen_by(query_) : Range{0, 0};
    centre_ = query_ + sequence_.diagonal(step.problem);
    scale_ = static_cast<Real>(step.problem.scale);
    bias_scale_ = static_cast<Real>(step.problem.bias_scale);
    softcap_ = static_cast<Real>(step.problem.softcap);
    slope_ = step.inputs.slopes ? *step.inputs.slopes.template at<float>(batch_, head_) : 0;
    keep_scale_ = static_cast<Real>(1 / (1 - step.problem.dropout));
    if (step.inputs.seed) {
      pattern_ = {
          *step.inputs.seed.template at<uint64_t>(0), keep_threshold(step.problem.dropout),
          static_cast<uint32_t>(batch_ * step.problem.dropout_step + step.problem.batch_offset),
          static_cast<uint32_t>(head_ * step.problem.dropout_step + step.problem.head_offset)};
    }
  }

  TE_HOST_DEVICE bool is_real() const { return is_real_; }

  TE_HOST_DEVICE Real sink() const {
    return is_real_ && step_.inputs.sink ? *step_.inputs.sink.template at<Real>(head_) : kHidden;
  }

  // This row's entry in lse, or in a tensor of that shape. The row must be real.
  TE_HOST_DEVICE Real& statistic(const Tensor& tensor) const {
    return *tensor.at<Real>(step_.problem.q.packed ? 0 : batch_, head_, sequence_.q.start + query_);
  }

  TE_HOST_DEVICE bool sees(int column) const {
    const int key = step_.block.first_key + column;
    if (!visible_.contains(key)) return false;
    if (is_padding(step_.inputs.kv_rows, step_.problem.kv, key)) return false;
    if (step_.inputs.mask_blocks) {
      return PackedMask::of_block_mask(step_.inputs).shows(batch_, head_, query_, key);
    }
    return !step_.inputs.mask || !element<bool>(step_.inputs.mask, key);
  }

  // The final score of a visible key. `derivative` receives its derivative by the product.
  TE_HOST_DEVICE Real score(Real product, int column, Real& derivative) const {
    const int key = step_.block.first_key + column;
    Real score = product * scale_;
    derivative = scale_;
    if (softcap_ > 0) {
      const Real squashed = std::tanh(score / softcap_);
      score = softcap_ * squashed;
      derivative *= 1 - squashed * squashed;
    }
    // Explicit fused operations round alike in both passes, whatever the compiler contracts.
    if (step_.inputs.bias) score = Lanes::fma(bias_scale_, bias(key), score);
    const auto distance = static_cast<Real>(key > centre_ ? key - centre_ : centre_ - key);
    return step_.inputs.slopes ? Lanes::fma(-slope_, distance, score) : score;
  }

  TE_HOST_DEVICE Real dropout_factor(int column) const {
    if (!step_.inputs.seed) return 1;
    const int key = step_.block.first_key + column;
    const bool kept = pattern_.keeps(query_ + sequence_.q.position, key + sequence_.kv.position);
    return kept ? keep_scale_ : 0;
  }

 private:
  TE_HOST_DEVICE bool is_padding(const Rows& rows, const Extent& extent, int row) const {
    return rows.padding && rows.padding[int64_t{batch_} * extent.rows + row];
  }

  // Clamped, because a packed sequence may be longer than its caller promised.
  template <typename T>
  TE_HOST_DEVICE T element(const Tensor& tensor, int key) const {
    return *tensor.at<T>(batch_, head_, smaller(query_, tensor.size[2] - 1),
                         smaller(key, tensor.size[3] - 1));
  }

  TE_HOST_DEVICE Real bias(int key) const {
    const Tensor& bias = step_.inputs.bias;
    switch (step_.problem.bias_dtype) {
      case DType::kFloat16:
        return static_cast<float>(element<typename Lanes::Half>(bias, key));
      case DType::kBFloat16:
        return static_cast<float>(element<typename Lanes::BFloat>(bias, key));
      case DType::kFloat32:
        return element<float>(bias, key);
      default:
        return static_cast<Real>(element<double>(bias, key));
    }
  }

  const Step& step_;
  int batch_, head_, query_, centre_;
  Sequence sequence_;
  bool is_real_;
  Range visible_;
  Real scale_, bias_scale_, softcap_, slope_, keep_scale_;
  DropoutPattern pattern_{};
};

template <typename Real, typename Operand, typename Lanes>
TE_HOST_DEVICE void forward_row(const Step& step, int64_t index, Lanes lanes) {
  const Row<Real, Lanes> row(step, index);
  constexpr Real kHidden = Row<Real, Lanes>::kHidden;
  const int keys = step.block.keys;
  Real* scores = static_cast<Real*>(step.scores) + index * keys;
  Operand* probs = static_cast<Operand*>(step.probs) + index * keys;

  Real row_max = kHidden, unused;
  for (int column = lanes.index(); column < keys; column += Lanes::kCount) {
    scores[column] = row.sees(column) ? row.score(scores[column], column, unused) : kHidden;
    row_max = larger(row_max, scores[column]);
  }
  row_max = lanes.max(row_max);
  const Real top = larger(row_max, row.sink());
  const Real shift = top == kHidden ? 0 : top;

  double partial_sum = 0;  // one CPU lane may add up a whole long row
  for (int column = lanes.index(); column < keys; column += Lanes::kCount) {
    scores[column] = scores[column] == kHidden ? 0 : std::exp(scores[column] - shift);
    partial_sum += scores[column];
  }
  const Real sum_of_keys = lanes.sum(static_cast<Real>(partial_sum));
  const Real sum = sum_of_keys + std::exp(row.sink() - shift);
  // Comparisons pass over a NaN score, and the sum does not.
  if (sum_of_keys != sum_of_keys && row_max != -kHidden) row_max = sum_of_keys;

  const Real inverse = 1 / sum;
  for (int column = lanes.index(); column < keys; column += Lanes::kCount) {
    const Real weight = scores[column];
    probs[column] = Operand(weight == 0 ? Real(0) : weight * inverse * row.dropout_factor(column));
  }

  if (lanes.index() != 0 || !row.is_real()) return;
  const Real log_sum = std::log(sum), lse = shift + log_sum;
  row.statistic(step.outputs.lse) = lse;
  if (step.outputs.row_max) row.statistic(step.outputs.row_max) = row_max;
  if (step.outputs.lse_residual) {
    row.statistic(step.outputs.lse_residual) = sum == 0 ? 0 : (shift - lse) + log_sum;
  }
}

template <typename Real, typename Operand, typename Lanes>
TE_HOST_DEVICE void backward_row(const Step& step, int64_t index, Lanes lanes) {
  const Row<Real, Lanes> row(step, index);
  const int keys = step.block.keys;
  const Real* scores = static_cast<Real*>(step.scores) + index * keys;
  Real* dprobs = static_cast<Real*>(step.dprobs) + index * keys;
  Operand* probs = static_cast<Operand*>(step.probs) + index * keys;
  Operand* dscores = static_cast<Operand*>(step.dscores) + index * keys;
  Real& delta = static_cast<Real*>(step.delta)[index];

  const auto read = [&](const Tensor& tensor) {
    return row.is_real() && tensor ? row.statistic(tensor) : Real(0);
  };
  const Real lse = read(step.outputs.lse), residual = read(step.outputs.lse_residual);
  const bool is_live = row.is_real() && lse != Row<Real, Lanes>::kHidden;
  const Real common = read(step.dlse) - delta;

  for (int column = lanes.index(); column < keys; column += Lanes::kCount) {
    Real kept = 0, gradient = 0, derivative = 0;
    if (is_live && row.sees(column)) {
      const Real prob = std::exp((row.score(scores[column], column, derivative) - lse) - residual);
      kept = prob * row.dropout_factor(column);
      gradient = kept * dprobs[column] + prob * common;
    }
    probs[column] = Operand(kept);
    dprobs[column] = gradient;
    dscores[column] = Operand(gradient * derivative);
  }

  lanes.synchronize();  // every lane has read delta
  if (lanes.index() == 0) delta = is_live ? std::exp((row.sink() - lse) - residual) * common : 0;
}

void measure_on_cpu(const Problem& problem, const Inputs& inputs, Sequence* sequences);
void run_on_cpu(const Step& step, int threads);

// Set by softmax_cuda.cu when it is linked.
struct CudaLaunchers {
  void (*measure)(const Problem&, const Inputs&, Sequence*, uintptr_t stream) = nullptr;
  void (*run)(const Step&, uintptr_t stream) = nullptr;
};

inline CudaLaunchers cuda_launchers;

}  // namespace te_attn::unfused
