// The only file that includes cuDNN's frontend, which is slow to compile.
#include "fused/plan.h"

#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "common/cuda_check.h"

// With headers of 9.21 or later the frontend gives bands, biases and sinks to another engine, which
// the guards were not tested with. Older headers keep it from that, whichever library is loaded.
static_assert(CUDNN_VERSION < 92100, "fused is built with the headers of cuDNN 9.19 or 9.20");

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace te_attn::fused {
namespace {

namespace fe = cudnn_frontend;
namespace modifiers = fe::graph::attn::score_modifiers;
using Graph = std::shared_ptr<fe::graph::Graph>;
using Value = std::shared_ptr<fe::graph::Tensor_attributes>;
using Mode = fe::PointwiseMode_t;

// Neither a handle nor a plan may be used by two threads at once. This is never destroyed, since
// CUDA may be gone before static destructors run.
struct Library {
  std::mutex mutex;
  std::map<int, cudnnHandle_t> handles;
  std::set<Graph> captured;  // a CUDA graph refers to their kernels for as long as it lives

  cudnnHandle_t handle() {
    // The name finds the copy that torch has loaded.
    if (!fe::cudnn_dlhandle) fe::cudnn_dlhandle = dlopen("libcudnn.so.9", RTLD_NOW);
    if (!fe::cudnn_dlhandle) throw BuildError(dlerror());
    int device;
    check_cuda(cudaGetDevice(&device), "find the current device");
    cudnnHandle_t& handle = handles[device];
    if (!handle && fe::detail::create_handle(&handle) != CUDNN_STATUS_SUCCESS) {
      handle = nullptr;
      throw BuildError("cudnnCreate failed");
    }
    return handle;
  }
};

Library& library() {
  static Library* const instance = new Library;
  return *instance;
}

fe::DataType_t data_type(const std::string& name) {
  static const std::map<std::string, fe::DataType_t> types = {
      {"float16", fe::DataType_t::HALF},
      {"bfloat16", fe::DataType_t::BFLOAT16},
      {"float32", fe::DataType_t::FLOAT},
      {"int32", fe::DataType_t::INT32},
      {"int64", fe::DataType_t::INT64}};
  return types.at(name);
}

int64_t uid_of(size_t operand_index) { return operand_index + 1; }

// Turns operands into the graph's tensors, by role.
class Operands {
 public:
  Operands(Graph graph, const std::vector<Operand>& operands) : graph_(graph), list_(operands) {}

  bool has(const std::string& role) const { return index_of(role) < list_.size(); }

  // Null if there is no such operand.
  Value input(const std::string& role) {
    if (!has(role)) return nullptr;
    Value& value = inputs_[role];
    if (!value) value = describe(graph_->tensor(fe::graph::Tensor_attributes()), role);
    return value;
  }

  Value output(const std::string& role) {
    const Value value = input(role);
    value->set_output(true);
    return value;
  }

  void name_output(const Value& value, const std::string& role) {
    describe(value, role)->set_output(true);
  }

 private:
  size_t index_of(const std::string& role) const {
    size_t index = 0;
    while (index < list_.size() && list_[index].role != role) ++index;
    return index;
  }

  Value describe(const Value& value, const std::string& role) {
    const size_t index = index_of(role);
    const Operand& operand = list_.at(index);
    value->set_name(role).set_uid(uid_of(index)).set_data_type(data_type(operand.dtype));
    value->set_dim(operand.sizes).set_stride(operand.strides);
    if (const Value offsets = input(role + "_offsets")) value->set_ragged_offset(offsets);
    return value;
  }

  Graph graph_;
  const std::vector<Operand>& list_;
  std::map<std::string, Value> inputs_;
};

// The keys that each query sees, in cuDNN's terms.
struct Band {
  fe::DiagonalAlignment_t alignment;
  std::optional<int64_t> left, right;

  explicit Band(const Options& options)
      : alignment(options.bottom_right ? fe::DiagonalAlignment_t::BOTTOM_RIGHT
                                       : fe::DiagonalAlignment_t::TOP_LEFT) {
    if (options.window_left >= 0) left = options.window_left + 1;  // cuDNN's is exclusive
    if (options.window_right >= 0) right = options.window_right;
  }
};

// What happens to a scaled score, as pointwise operations. The frontend's own ALiBi would not do:
// it uploads its slopes from a temporary on every run, which a CUDA graph replays after it is
// freed.
class CustomScores {
 public:
  CustomScores(Operands& operands, const Options& options)
      : options_(options),
        slopes_(operands.input("slopes")),
        lengths_q_(operands.input("lengths_q")),
        lengths_kv_(operands.input("lengths_kv")),
        rows_q_(operands.input("q")->get_dim()[2]),
        rows_kv_(operands.input("k")->get_dim()[2]) {}

  Value forward(const Graph& graph, Value score) {
    if (options_.softcap) score = softcap_.forward(graph, score, cap());
    if (slopes_) score = add_alibi(graph, score);
    if (lengths_q_) score = modifiers::padding_mask(graph, score, lengths_kv_, lengths_q_);
    const Band band(options_);
    return modifiers::sliding_window_mask(graph, score, band.alignment, band.left, band.right,
                                          rows_q_, rows_kv_, lengths_q_, lengths_kv_);
  }

  Value backward(const Graph& graph, const Value& gradient) {
    return softcap_.backward(graph, gradient, cap());
  }

 private:
  using Pointwise = fe::graph::Pointwise_attributes;

  Value cap() const { return std::make_shared<fe::graph::Tensor_attributes>(options_.softcap); }

  static Pointwise on_integers(Mode mode) {
    return Pointwise().set_mode(mode).set_compute_data_type(fe::DataType_t::INT32);
  }

  static Value integer(const Value& value) {
    value->set_data_type(fe::DataType_t::INT32);
    return value;
  }

  Value add_alibi(const Graph& graph, const Value& score) const {
    const auto index = [&](int axis) {
      return integer(graph->pointwise(score, on_integers(Mode::GEN_INDEX).set_axis(axis)));
    };
    const Value row = index(2), column = index(3);
    const Value distance = integer(graph->pointwise(column, row, on_integers(Mode::SUB)));
    const Value slanted = graph->pointwise(distance, slopes_, Pointwise().set_mode(Mode::MUL));
    if (options_.window_right == 0) {  // no visible distance is positive
      return graph->pointwise(score, slanted, Pointwise().set_mode(Mode::ADD));
    }
    const Value penalty = graph->pointwise(slanted, Pointwise().set_mode(Mode::ABS));
    return graph->pointwise(score, penalty, Pointwise().set_mode(Mode::SUB));
  }

  Options options_;
  Value slopes_, lengths_q_, lengths_kv_;
  int64_t rows_q_, rows_kv_;
  modifiers::Softcap softcap_;
};

// Sets what both passes share. Returns the custom scores, if there are any.
template <typename Attributes>
std::shared_ptr<CustomScores> configure(Attributes& attributes, Operands& operands,
                                        const Options& options) {
  attributes.set_attn_scale(options.scale);
  if (operands.has("bias")) attributes.set_bias(operands.input("bias"));
  if (operands.has("seed")) {
    attributes.set_dropout(options.dropout, operands.input("seed"), operands.input("counter"));
  }
  if (operands.has("lengths_q")) {
    attributes.set_seq_len_q(operands.input("lengths_q"))
        .set_seq_len_kv(operands.input("lengths_kv"))
        .set_padding_mask(!options.custom_scores);
  }
  if (options.custom_scores) {
    const auto scores = std::make_shared<CustomScores>(operands, options);
    attributes.set_score_mod(
        [=](Graph graph, Value score) { return scores->forward(graph, score); });
    return scores;
  }
  const Band band(options);
  attributes.set_diagonal_alignment(band.alignment);
  if (band.left) attributes.set_diagonal_band_left_bound(*band.left);
  if (band.right) attributes.set_diagonal_band_right_bound(*band.right);
  return nullptr;
}

void add_forward(const Graph& graph, Operands& operands, const Options& options) {
  fe::graph::SDPA_attributes attributes;
  configure(attributes, operands, options);
  if (operands.has("sink")) attributes.set_sink_token(operands.input("sink"));
  attributes.set_generate_stats(operands.has("lse"));
  if (operands.has("row_max")) {
    attributes.set_logit_max(operands.output("row_max"))
        .set_score_sum_exp(operands.output("row_sum"));
  }
  const auto [out, lse] =
      graph->sdpa(operands.input("q"), operands.input("k"), operands.input("v"), attributes);
  operands.name_output(out, "out");
  if (operands.has("lse")) operands.name_output(lse, "lse");
}

void add_backward(const Graph& graph, Operands& operands, const Options& options) {
  fe::graph::SDPA_backward_attributes attributes;
  const auto scores = configure(attributes, operands, options);
  if (options.softcap) {
    attributes.set_score_mod_bprop(
        [=](Graph graph, Value gradient) { return scores->backward(graph, gradient); });
  }
  attributes.set_deterministic_algorithm(options.deterministic);
  if (operands.has("dbias")) attributes.set_dbias(operands.output("dbias"));
  if (operands.has("q_offsets")) {
    attributes.set_max_total_seq_len_q(options.tokens_q)
        .set_max_total_seq_len_kv(options.tokens_kv);
  }
  const auto [dq, dk, dv] = graph->sdpa_backward(
      operands.input("q"), operands.input("k"), operands.input("v"), operands.input("out"),
      operands.input("dout"), operands.input("lse"), attributes);
  operands.name_output(dq, "dq");
  operands.name_output(dk, "dk");
  operands.name_output(dv, "dv");
}

}  // namespace

Plan::Plan(const std::vector<Operand>& list, const Options& options) try {
  const std::lock_guard lock(library().mutex);
  const cudnnHandle_t handle = library().handle();
  graph_ = std::make_shared<fe::graph::Graph>();
  graph_->set_io_data_type(data_type(list.at(0).dtype))
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  Operands operands(graph_, list);
  (operands.has("dout") ? add_backward : add_forward)(graph_, operands, options);
  auto status = graph_->build(handle, {fe::HeurMode_t::A});
  if (status.is_good()) status = graph_->get_workspace_size(workspace_bytes_);
  if (status.is_bad()) throw BuildError(status.get_message());
} catch (const std::exception& error) {
  throw BuildError(error.what());  // the frontend also throws exceptions of its own
}

void Plan::run(const std::vector<uintptr_t>& pointers, void* workspace, cudaStream_t stream) const {
  std::unordered_map<int64_t, void*> arguments;
  for (size_t index = 0; index < pointers.size(); ++index) {
    arguments[uid_of(index)] = reinterpret_cast<void*>(pointers[index]);
  }
  cudaStreamCaptureStatus capture;
  check_cuda(cudaStreamIsCapturing(stream, &capture), "query the stream");

  const std::lock_guard lock(library().mutex);
  if (capture != cudaStreamCaptureStatusNone) library().captured.insert(graph_);
  const cudnnHandle_t handle = library().handle();
  if (fe::detail::set_stream(handle, stream) != CUDNN_STATUS_SUCCESS) {
    throw std::runtime_error("cuDNN did not accept the stream");
  }
  auto status = graph_->execute(handle, arguments, workspace);
  if (status.is_bad()) throw std::runtime_error("cuDNN failed: " + status.get_message());
}

}  // namespace te_attn::fused
