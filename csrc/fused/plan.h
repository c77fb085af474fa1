// One cuDNN attention graph, built for fixed sizes and strides.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace cudnn_frontend::graph {
class Graph;
}

namespace te_attn::fused {

// A tensor of the graph. The graph is a backward one if it has a "dout", and has each feature whose
// tensor is present. A tensor "x" is ragged if there is an "x_offsets".
struct Operand {
  std::string role;
  std::string dtype;                    // as torch spells it
  std::vector<int64_t> sizes, strides;  // [batch, heads, rows, columns]
};

struct Options {
  float scale = 1, softcap = 0, dropout = 0;
  int window_left = -1, window_right = -1;  // -1 is unbounded
  bool bottom_right = false;
  bool custom_scores = false;  // spell out ALiBi, softcap and the masks as pointwise operations
  bool deterministic = false;
  int64_t tokens_q = 0, tokens_kv = 0;  // most rows of a ragged buffer; sizes the workspace
};

struct BuildError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Both building and running use the current device, and may be called from any thread.
class Plan {
 public:
  Plan(const std::vector<Operand>& operands, const Options& options);

  int64_t workspace_bytes() const { return workspace_bytes_; }

  // `pointers` are in the order of the operands.
  void run(const std::vector<uintptr_t>& pointers, void* workspace, cudaStream_t stream) const;

 private:
  std::shared_ptr<cudnn_frontend::graph::Graph> graph_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace te_attn::fused
