// The softmax step on the CPU, where matrix products always take float32 or float64.
#include <cstring>
#include <future>
#include <vector>

#include "unfused/softmax.h"

namespace te_attn::unfused {
namespace {

float float_from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

struct OneLane {
  struct BFloat {
    uint16_t bits;
    explicit operator float() const { return float_from_bits(uint32_t{bits} << 16); }
  };

  struct Half {
    uint16_t bits;
    explicit operator float() const {
      const uint32_t exponent = bits >> 10 & 0x1F, fraction = bits & 0x3FF;
      const uint32_t rebiased = exponent == 0x1F ? 0xFF : exponent + 112;
      const float magnitude =
          exponent == 0 ? fraction * 0x1p-24f : float_from_bits(rebiased << 23 | fraction << 13);
      return bits >> 15 ? -magnitude : magnitude;
    }
  };

  static constexpr int kCount = 1;
  int index() const { return 0; }
  void synchronize() const {}

  template <typename T>
  T max(T value) const {
    return value;
  }
  template <typename T>
  T sum(T value) const {
    return value;
  }
  template <typename T>
  static T fma(T a, T b, T c) {
    return std::fma(a, b, c);
  }
};

template <typename Real>
void run_rows(const Step& step, int64_t begin, int64_t end) {
  for (int64_t index = begin; index < end; ++index) {
    if (step.is_backward) {
      backward_row<Real, Real>(step, index, OneLane{});
    } else {
      forward_row<Real, Real>(step, index, OneLane{});
    }
  }
}

}  // namespace

void measure_on_cpu(const Problem& problem, const Inputs& inputs, Sequence* sequences) {
  for (int batch = 0; batch < problem.batch; ++batch) {
    measure_sequence(problem, inputs, batch, sequences, OneLane{});
  }
}

void run_on_cpu(const Step& step, int threads) {
  constexpr int64_t kScoresWorthAThread = 1 << 16;
  const auto run = step.problem.dtype == DType::kFloat64 ? run_rows<double> : run_rows<float>;
  const int64_t rows = step.row_count();
  const auto shares = clamped<int64_t>(rows * step.block.keys / kScoresWorthAThread, 1, threads);
  std::vector<std::future<void>> others;
  for (int64_t share = 1; share < shares; ++share) {
    others.push_back(std::async(std::launch::async, run, std::cref(step), rows * share / shares,
                                rows * (share + 1) / shares));
  }
  run(step, 0, rows / shares);
  for (auto& other : others) other.get();
}

}  // namespace te_attn::unfused
