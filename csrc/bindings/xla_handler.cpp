// te_attn._C.xla: the handlers that XLA calls, and the planning of a call while JAX lowers it.
//
// A call has one attribute, its description. Its arguments and results are the arrays that the
// description lists, and then a workspace of bytes.
#include <pybind11/functional.h>

#include <mutex>

#include "bindings/parts.h"
#include "bindings/xla_abi.h"
#include "bindings/xla_pass.h"

namespace te_attn::xla {
namespace {

namespace py = pybind11;

constexpr int kFormat = 1;
constexpr size_t kMostPlans = 1024;

Tensor dense_tensor(void* data, const int64_t* sizes, int64_t rank) {
  if (rank > 4) throw std::invalid_argument("a kernel takes arrays of at most 4 axes");
  Tensor tensor;
  tensor.data = data;
  for (int64_t axis = rank, stride = 1; axis-- > 0; stride *= sizes[axis]) {
    bindings::set_axis(tensor, axis, sizes[axis], stride);
  }
  return tensor;
}

struct Plan {
  std::vector<std::string> names;  // of the arrays
  std::shared_ptr<Pass> pass;

  explicit Plan(const Description& description) {
    if (description.integer("format") != kFormat) {
      throw std::invalid_argument("another version of te_attn lowered this program");
    }
    const std::string backend = description.text("backend");
    if (!backends().count(backend)) {
      throw std::invalid_argument("this program needs " + backend + ", which is not in this build");
    }
    names = description.words("arrays");
    pass = backends().at(backend)(description);
  }
};

// By description. It is never destroyed, since CUDA may be gone before static destructors run.
class Plans {
 public:
  static Plans& instance() {
    static Plans* const plans = new Plans;
    return *plans;
  }

  std::shared_ptr<Plan> find_or_make(std::string_view lines) {
    const std::lock_guard lock(mutex_);
    if (const auto found = plans_.find(lines); found != plans_.end()) return found->second;
    const auto plan = std::make_shared<Plan>(Description(lines));
    if (plans_.size() == kMostPlans) plans_.clear();
    return plans_[std::string(lines)] = plan;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Plan>, std::less<>> plans_;
};

void execute(const abi::CallFrame& frame, void* stream) {
  const abi::Attributes& attributes = frame.attributes;
  if (attributes.count != 1 || attributes.kinds[0] != attributes.kText) {
    throw std::invalid_argument("the call has no description");
  }
  const auto* lines = static_cast<const abi::Text*>(attributes.values[0]);
  const std::shared_ptr<Plan> plan = Plans::instance().find_or_make({lines->data, lines->size});

  const abi::Buffers &arguments = frame.arguments, &results = frame.results;
  const int64_t count = plan->names.size();
  if (!results.count || arguments.count + results.count != count + 1) {
    throw std::invalid_argument("the call's arrays are not those of its description");
  }
  Arrays arrays;
  arrays.reserve(count);
  for (int64_t index = 0; index < count; ++index) {
    const abi::Buffer& buffer =
        index < arguments.count ? *arguments.items[index] : *results.items[index - arguments.count];
    arrays.push_back({plan->names[index], dense_tensor(buffer.data, buffer.sizes, buffer.rank)});
  }
  const abi::Buffer& workspace = *results.items[results.count - 1];
  plan->pass->run(arrays, {workspace.data, static_cast<size_t>(workspace.sizes[0])}, stream);
}

// XLA refuses a handler that claims a newer interface than its own.
void answer_query(const abi::Runtime* runtime, abi::Metadata& metadata) {
  const int minor = runtime ? smaller(runtime->version.minor, abi::kNewestMinorVersion) : 1;
  metadata.version = {{sizeof(abi::Version), nullptr}, 0, minor};
  metadata.traits = metadata.kRunsInCommandBuffers;
}

template <bool kHasStream>
abi::Error* handle(abi::CallFrame* frame) noexcept {
  abi::Extension* const extension = frame->header.extensions;
  if (extension && extension->kind == extension->kMetadataQuery) {
    answer_query(frame->runtime, *extension->metadata);
    return nullptr;
  }
  abi::StreamRequest request{{sizeof request, nullptr}, frame->context, nullptr};
  if (kHasStream) {
    if (abi::Error* error = frame->runtime->get_stream(&request)) return error;
  }
  try {
    execute(*frame, request.stream);
    return nullptr;
  } catch (const std::exception& error) {
    const std::string message = std::string("te_attn: ") + error.what();
    abi::ErrorRequest failure{
        {sizeof failure, nullptr}, message.c_str(), abi::ErrorRequest::kFailedPrecondition};
    return frame->runtime->create_error(&failure);
  }
}

// `source` gives each field as text. Returns the description and the workspace's bytes.
std::pair<std::string, size_t> plan(const Description::Source& source,
                                    const std::vector<std::vector<int64_t>>& shapes, int device) {
  const Description recorded([&](const std::string& name) {
    return name == "format" ? std::to_string(kFormat) : source(name);
  });
  Plan{recorded};
  const std::string lines = recorded.lines();
  const std::shared_ptr<Plan> plan = Plans::instance().find_or_make(lines);

  void* const any_aligned_address = reinterpret_cast<void*>(256);
  Arrays arrays;
  for (const std::vector<int64_t>& shape : shapes) {
    const Tensor tensor = dense_tensor(any_aligned_address, shape.data(), shape.size());
    arrays.push_back({plan->names.at(arrays.size()), tensor});
  }
  return {lines, plan->pass->prepare(arrays, device)};
}

const bindings::RegisterPart kPart("xla", [](py::module_& module) {
  module.attr("cpu_handler") = py::capsule(reinterpret_cast<void*>(handle<false>));
  module.attr("cuda_handler") = py::capsule(reinterpret_cast<void*>(handle<true>));
  module.def("plan", plan);
});

}  // namespace
}  // namespace te_attn::xla
