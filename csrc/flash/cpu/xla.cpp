// Flash on the CPU, as XLA runs it.
#include <sched.h>

#include "bindings/xla_pass.h"
#include "flash/cpu/call.h"

namespace te_attn::flash_cpu {
namespace {

// Starting a thread costs about as much as this many multiplications.
constexpr double kProductsPerThread = 1 << 21;

int threads_for(const Problem& problem) {
  cpu_set_t cores;
  const int available = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  const double queries = problem.q.rows * (problem.q.packed ? 1.0 : problem.batch);
  const double scores = queries * problem.heads * problem.kv.max_length;
  const double products = scores * (problem.head_qk + problem.head_v);
  return static_cast<int>(clamped<double>(products / kProductsPerThread, 1, available));
}

class XlaPass final : public xla::Pass {
 public:
  explicit XlaPass(const xla::Description& description)
      : problem_(bindings::read_problem(description)),
        math_(tile_math(instruction_sets().front())) {}

  size_t prepare(const xla::Arrays&, int) override { return 0; }  // each thread has its own

  void run(const xla::Arrays& arrays, xla::Workspace, void*) override {
    const Tensors tensors = xla::as_tensors(arrays);
    const Call call(problem_, tensors.inputs, tensors.outputs, math_, threads_for(problem_));
    if (tensors.dout) {
      backward(call, tensors.dout, tensors.dlse, tensors.gradients);
    } else {
      forward(call);
    }
  }

 private:
  const Problem problem_;
  const TileMath& math_;
};

const xla::RegisterBackend<XlaPass> kBackend("flash_cpu");

}  // namespace
}  // namespace te_attn::flash_cpu
