// te_attn._C.flash_cache
#include "bindings/parts.h"
#include "flash/driver.h"
#include "flash/support/append.h"

namespace te_attn::flash {
namespace {

namespace py = pybind11;

template <typename... Fields>
void unpack(const py::tuple& tuple, Fields&... fields) {
  size_t index = 0;
  ((fields = tuple[index++].cast<Fields>()), ...);
}

void append(const py::tuple& pages, const py::tuple& tokens, const py::object& rotation,
            const Tensor& totals, bool is_float16, bool stores_e4m3, int device, bool is_hopper,
            uintptr_t stream) {
  Append job;
  unpack(pages, job.k_cache, job.v_cache, job.table, job.k_descale, job.v_descale);
  unpack(tokens, job.k, job.v, job.starts, job.cu_seqlens, job.is_packed);
  if (!rotation.is_none()) {
    unpack(rotation, job.q, job.cos, job.sin, job.interleaved, job.q_advances, job.has_float_angles,
           job.rotated_q);
  }
  job.totals = totals, job.stores_e4m3 = stores_e4m3;
  Target target;
  target.device = device, target.is_hopper = is_hopper;

  const py::gil_scoped_release unlocked;
  ensure_context(device);
  append_to_cache(Call(target, nullptr, reinterpret_cast<cudaStream_t>(stream)), job,
                  is_float16 ? DType::kFloat16 : DType::kBFloat16);
}

void bind(py::module_& module) { module.def("append", append); }

const bindings::RegisterPart registered("flash_cache", bind);

}  // namespace
}  // namespace te_attn::flash
