// All that a configuration of the sliced family may name.
#pragma once

#include "flash/sliced/backward.cuh"
#include "flash/sliced/bias_gradient.cuh"
#include "flash/sliced/forward.cuh"
#include "flash/sliced/group_cores.cuh"
#include "flash/sliced/latent_forward.cuh"
#include "flash/sliced/warp_cores.cuh"
