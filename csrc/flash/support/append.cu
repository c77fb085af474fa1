// One launch rotates the queries and the new keys, rounds to the cache's dtype, writes, and adds up
// the lengths.
#include <cuda_fp8.h>

#include "flash/support/append.h"
#include "flash/tile/fragment.cuh"

namespace te_attn::flash {
namespace {

constexpr int kWarps = 8;
constexpr int kLoads = 4;  // that a lane has in flight

TE_DEVICE int64_t capacity_of(const Append& append) {
  return int64_t{append.k_cache.size[1]} * append.table.size[1];
}

// By one warp.
TE_DEVICE void add_up_lengths(const Append& append) {
  int total = 0;
  if (lane_index() == 0) *append.totals.at<int>(0) = 0;
  for (int first = 0; first < append.k.size[0]; first += 32) {
    const int batch = first + lane_index();
    const bool exists = batch < append.k.size[0];
    const int64_t end = exists ? int64_t{*append.starts.at<int>(batch)} + append.k.size[1] : 0;
    int sum = clamped<int64_t>(end, 0, capacity_of(append));
    for (int step = 1; step < 32; step *= 2) {
      const int lower = __shfl_up_sync(kAllLanes, sum, step);
      if (lane_index() >= step) sum += lower;
    }
    if (exists) *append.totals.at<int>(batch + 1) = total + sum;
    total += __shfl_sync(kAllLanes, sum, 31);
  }
}

// A row's sequence, or -1 if the row is not real; and its place among that one's new tokens.
TE_DEVICE int2 locate(const Append& append, int entry, int row) {
  const auto first_of = [&](int batch) { return *append.cu_seqlens.at<int>(batch); };
  if (!append.cu_seqlens) return {entry, row};
  int batch = entry;
  if (append.is_packed) {
    for (int past = append.cu_seqlens.size[0] - 1; past - batch > 1;) {
      const int middle = (batch + past) / 2;
      (first_of(middle) <= row ? batch : past) = middle;
    }
    row -= first_of(batch);
  }
  return {row < first_of(batch + 1) - first_of(batch) ? batch : -1, row};
}

// One head of one token. `position` is that of its angles, or -1 if it is not rotated.
template <typename Element>
struct Row {
  const Append& append;
  const Element* values;
  int64_t stride, position;

  TE_DEVICE float at(int channel) const {
    const float own = values[channel * stride];
    const int pairs = append.cos.size[1];
    if (position < 0 || !append.cos || channel >= 2 * pairs) return own;
    // A token must not take another position's angles.
    if (position >= append.cos.size[0]) return __int_as_float(0x7FFFFFFF);
    const bool is_second = append.interleaved ? channel % 2 : channel >= pairs;
    const int pair = append.interleaved ? channel / 2 : channel - is_second * pairs;
    const int partner = append.interleaved ? channel ^ 1 : is_second ? pair : pair + pairs;
    const auto angle = [&](const Tensor& angles) {
      return append.has_float_angles ? *angles.at<float>(position, pair)
                                     : static_cast<float>(*angles.at<Element>(position, pair));
    };
    const float turned = __fmul_rn(values[partner * stride], angle(append.sin));
    return __fadd_rn(__fmul_rn(own, angle(append.cos)), is_second ? turned : -turned);
  }

  template <typename Store>
  TE_DEVICE void for_each(int width, Store store) const {
    for (int first = lane_index(); first < width; first += 32 * kLoads) {
      float loaded[kLoads];
      TE_UNROLL
      for (int i = 0; i < kLoads; ++i) loaded[i] = at(smaller(first + 32 * i, width - 1));
      TE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        if (first + 32 * i < width) store(first + 32 * i, Element(loaded[i]));
      }
    }
  }
};

template <typename Element>
TE_DEVICE void rotate_query(const Append& append, int64_t index) {
  const int* size = append.q.size;
  const int head = index % size[2], row = index / size[2] % size[1];
  const int batch = index / size[2] / size[1];
  const int64_t position = int64_t{*append.starts.at<int>(batch)} + (append.q_advances ? row : 0);
  // One that is outside the cache takes the nearest angles.
  const bool is_outside = position < 0 || position >= capacity_of(append);
  const Row<Element> query{
      append, append.q.at<Element>(batch, row, head), append.q.stride[3],
      is_outside ? clamped<int64_t>(position, 0, append.cos.size[0] - 1) : position};
  Element* target = append.rotated_q.at<Element>(batch, row, head);
  query.for_each(size[3], [&](int channel, Element value) { target[channel] = value; });
}

template <typename Element>
TE_DEVICE void write_head(const Append& append, int64_t index, bool is_key) {
  const Tensor &given = is_key ? append.k : append.v,
               &cache = is_key ? append.k_cache : append.v_cache;
  const int head = index % given.size[2], row = index / given.size[2] % given.size[1];
  const int entry = index / given.size[2] / given.size[1];
  const auto [batch, step] = locate(append, entry, row);
  if (batch < 0) return;
  const int64_t position = int64_t{*append.starts.at<int>(batch)} + step;
  if (position < 0 || position >= capacity_of(append)) return;
  const unsigned column = static_cast<unsigned>(position) / cache.size[1];
  const int page = append.table ? *append.table.at<int>(batch, column) : batch;
  if (page < 0 || page >= cache.size[0]) return;

  const int slot = position - column * cache.size[1];
  const Tensor& descales = is_key ? append.k_descale : append.v_descale;
  const float descale = descales ? *descales.at<float>(batch, head) : 1;
  const Row<Element> source{append, given.at<Element>(entry, row, head), given.stride[3],
                            is_key ? position : -1};
  source.for_each(given.size[3], [&](int channel, Element value) {
    if (append.stores_e4m3) {
      *cache.at<__nv_fp8_e4m3>(page, slot, head, channel) = __nv_fp8_e4m3(float{value} / descale);
    } else {
      *cache.at<Element>(page, slot, head, channel) = value;
    }
  });
}

TE_HOST_DEVICE int64_t count_heads(const Tensor& matrix) {
  return matrix ? int64_t{matrix.size[0]} * matrix.size[1] * matrix.size[2] : 0;
}

// The first warp adds up the lengths. Each of the others takes one head of one token.
template <typename Element>
__global__ void __launch_bounds__(32 * kWarps)
    append_kernel(const __grid_constant__ Append append) {
  wait_for_previous_kernel();
  const int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32 - 1;
  const int64_t keys = count_heads(append.k);
  if (index < 0) {
    if (append.totals) add_up_lengths(append);
  } else if (index < 2 * keys) {
    write_head<Element>(append, index < keys ? index : index - keys, index < keys);
  } else if (index - 2 * keys < count_heads(append.q)) {
    rotate_query<Element>(append, index - 2 * keys);
  }
}

}  // namespace

void append_to_cache(const Call& call, const Append& append, DType dtype) {
  const auto kernel =
      dtype == DType::kFloat16 ? append_kernel<__half> : append_kernel<__nv_bfloat16>;
  const int64_t warps = 1 + 2 * count_heads(append.k) + count_heads(append.q);
  call.launch(reinterpret_cast<const void*>(kernel), ceil_div<int64_t>(warps, kWarps), 32 * kWarps,
              0, append);
}

}  // namespace te_attn::flash
