// The TMA descriptors of a launch.
#pragma once

#include <cuda.h>

#include "flash/params.h"

namespace te_attn::flash {
struct Kernel;
}

namespace te_attn::flash::sm90 {

// TMA fills with zeros only past the end of a tensor, yet a sequence may end anywhere, with a
// neighbour's rows or NaN after it. So each map claims kMappedRows rows, a load starts at
// kMappedRows - length, and the sequence ends where the map does. Three more axes steer the
// address:
//
//   axis     stride              coordinate
//   columns  2 bytes             column
//   rows     row stride          kMappedRows - length + row
//   shift    row stride          start + length
//   offset   16 bytes            that of the batch entry and head
//   wrap     2^34 - row stride   kMappedRows, which modulo 2^64 takes that many rows off again
constexpr int kMappedRows = 1 << 30;
constexpr int kOffsetElements = 8;

struct TensorMaps {
  CUtensorMap held_first, held_second;      // Q and dO, or K and V; a forward holds only Q
  CUtensorMap first, second;                // the pair that is streamed
  CUtensorMap first_result, second_result;  // the output, or the gradients of what is held
  CUtensorMap bias, out, out_residual;
};

// Whether every tensor's offsets fit the coordinates above.
bool can_map(const Params& params);

// Whether TMA can read this bias.
bool can_map_bias(const Params& params);

TensorMaps encode_tensor_maps(const Params& params, const Kernel& kernel);

}  // namespace te_attn::flash::sm90
