#include "flash/cpu/threads.h"

#include <dlfcn.h>

#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

namespace te_attn::flash_cpu {
namespace {

using Entry = void (*)(void*);
using OpenMpParallel = void (*)(Entry entry, void* argument, unsigned threads, unsigned flags);

// torch's OpenMP threads spin for a while after each of its ops, so threads of our own would fight
// them for the cores. Borrow them instead, through the entry point that GNU's, LLVM's and Intel's
// runtimes share. Linking a runtime could load a second one.
OpenMpParallel loaded_openmp() {
  static const auto found = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return found;
}

void run_on_new_threads(Entry entry, void* argument, int threads) {
  std::vector<std::thread> others;
  others.reserve(threads);
  try {
    for (int index = 1; index < threads; ++index) others.emplace_back(entry, argument);
  } catch (const std::system_error&) {
    // The threads that did start take all the tasks.
  }
  entry(argument);
  for (std::thread& thread : others) thread.join();
}

struct Job {
  const std::function<void()>& work;
  std::once_flag failed{};
  std::exception_ptr failure{};

  static void enter(void* argument) {
    Job& job = *static_cast<Job*>(argument);
    try {
      job.work();
    } catch (...) {
      std::call_once(job.failed, [&] { job.failure = std::current_exception(); });
    }
  }
};

}  // namespace

void run_on_threads(int threads, const std::function<void()>& work) {
  if (threads <= 1) return work();
  Job job{work};
  if (const OpenMpParallel parallel = loaded_openmp()) {
    parallel(Job::enter, &job, threads, 0);
  } else {
    run_on_new_threads(Job::enter, &job, threads);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace te_attn::flash_cpu
