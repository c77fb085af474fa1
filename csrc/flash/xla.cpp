// Flash on a GPU, as XLA runs it.
#include "bindings/xla_gpu.h"
#include "bindings/xla_pass.h"
#include "flash/bindings.h"

namespace te_attn::flash {
namespace {

Target read_target(const bindings::Fields& source) {
  Target target;
  target.multiprocessors = source.count("multiprocessors");
  target.shared_limit = source.count("shared_limit");
  target.is_hopper = source.flag("is_hopper");
  target.family = source.flag("uses_sm90") ? Family::kSm90 : Family::kSm80;
  target.long_rows = source.flag("long_rows");
  target.one_pass = source.flag("one_pass");
  target.key_parts = source.count("key_parts");
  const std::vector<int64_t> bias_parts = source.integers("bias_parts");
  target.bias_batches = bias_parts.at(0), target.bias_heads = bias_parts.at(1);
  target.run_time = RunTimeKernels::named(source.text("run_time"));
  target.compares_addresses = false;  // they are made up while a program is lowered
  return target;
}

class XlaPass final : public xla::Pass {
 public:
  explicit XlaPass(const xla::Description& description)
      : problem_(bindings::read_problem(description)),
        target_(read_target(description)),
        gpu_(description) {}

  size_t prepare(const xla::Arrays& arrays, int) override {
    const Tensors tensors = xla::as_tensors(arrays);
    compile_missing(target_, problem_, tensors);
    return larger(workspace_bytes(target_, problem_, tensors), bytes_for_built_kernels(tensors));
  }

  void run(const xla::Arrays& arrays, xla::Workspace workspace, void* stream) override {
    const Tensors tensors = xla::as_tensors(arrays);
    Target target = target_;
    target.device = gpu_.current_device();
    const auto run_on_target = [&] {
      void* const scratch = workspace.require(workspace_bytes(target, problem_, tensors));
      flash::run(target, problem_, tensors, scratch, static_cast<cudaStream_t>(stream));
    };
    try {
      return run_on_target();
    } catch (const NotCompiled&) {  // this process never lowered the program
      if (!bytes_for_built_kernels(tensors)) {
        throw std::runtime_error(
            "this call needs a kernel that is compiled while JAX lowers it, and this process has "
            "not lowered it; lower the same call here first");
      }
    }
    target.run_time = nullptr;
    run_on_target();
  }

 private:
  // At least 1 if the kernels that were built ahead can run the pass, and otherwise 0.
  size_t bytes_for_built_kernels(const Tensors& tensors) const try {
    if (problem_.batch_invariant) return 0;  // other kernels would give other bits
    Target target = target_;
    target.run_time = nullptr;
    return larger<size_t>(workspace_bytes(target, problem_, tensors), 1);
  } catch (const std::exception&) {
    return 0;
  }

  const Problem problem_;
  const Target target_;
  const xla::PlannedGpu gpu_;
};

const xla::RegisterBackend<XlaPass> kBackend("flash");

}  // namespace
}  // namespace te_attn::flash
