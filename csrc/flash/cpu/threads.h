// Shares tasks among threads.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <vector>

namespace te_attn::flash_cpu {

// Runs `work` on up to `threads` threads at once, and rethrows the first exception.
void run_on_threads(int threads, const std::function<void()>& work);

// Each thread builds one Worker, which owns its scratch, and runs the tasks that it draws in order.
template <typename Worker, typename Task, typename... Arguments>
void run_tasks(int threads, const std::vector<Task>& tasks, const Arguments&... arguments) {
  if (tasks.empty()) return;
  std::atomic<size_t> next{0};
  run_on_threads(tasks.size() == 1 ? 1 : threads, [&] {
    size_t index = next++;
    if (index >= tasks.size()) return;
    Worker worker(arguments...);
    for (; index < tasks.size(); index = next++) worker.run(tasks[index]);
  });
}

}  // namespace te_attn::flash_cpu
