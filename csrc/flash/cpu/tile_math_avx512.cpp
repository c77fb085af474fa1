#include "flash/cpu/simd/table.h"

const te_attn::flash_cpu::TileMath te_attn::flash_cpu::kAvx512Math = make_table();
