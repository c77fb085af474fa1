// Dropout as a pure function of seed, batch, head, query position and key position.
//
// One Philox call decides a cell of 4 x 4 scores. Along each axis a cell holds the positions
// {2a, 2a + 1, 2a + 8, 2a + 9} of a block of 16, which is how a tensor-core fragment holds them, so
// a score matrix and its transpose are equally cheap to serve.
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace te_attn {

struct RandomWords {
  uint32_t word[4];
};

struct WideProduct {
  uint32_t low, high;
};

TE_HOST_DEVICE WideProduct multiply_wide(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  // Written in C++, each product is followed by a needless addition.
  WideProduct product;
  asm("{ .reg .b64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide; }"
      : "=r"(product.low), "=r"(product.high)
      : "r"(a), "r"(b));
  return product;
#else
  return {a * b, static_cast<uint32_t>(uint64_t{a} * b >> 32)};
#endif
}

// Philox4x32 (Salmon et al., 2011), with the 7 rounds that they found to pass BigCrush. Its key
// is fixed, which makes the round keys constants; the seed goes into the counter instead.
TE_HOST_DEVICE RandomWords philox(RandomWords counter) {
  uint32_t key_low = 0x243F6A88u, key_high = 0x85A308D3u;
  TE_UNROLL
  for (int round = 0; round < 7; ++round) {
    const WideProduct first = multiply_wide(counter.word[0], 0xD2511F53u);
    const WideProduct second = multiply_wide(counter.word[2], 0xCD9E8D57u);
    counter = {{second.high ^ counter.word[1] ^ key_low, second.low,
                first.high ^ counter.word[3] ^ key_high, first.low}};
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  return counter;
}

// The probability of keeping a score, in units of 2^-31.
TE_HOST_DEVICE uint32_t keep_threshold(double dropout) {
  return static_cast<uint32_t>((1 - dropout) * 2147483648.0);
}

// The dropout pattern of one head of one sequence.
struct DropoutPattern {
  uint64_t seed;       // the first element of the seed tensor, drawn at random
  uint32_t threshold;  // from keep_threshold
  uint32_t batch, head;

  TE_HOST_DEVICE static uint32_t cell_of(uint32_t position) {
    return (position >> 4) * 4 + (position >> 1 & 3);
  }
  TE_HOST_DEVICE static uint32_t slot_of(uint32_t position) {
    return (position & 1) | (position >> 2 & 2);
  }

  // A score is kept where word (query slot) has the top bit of byte (key slot) set.
  TE_HOST_DEVICE RandomWords cell_signs(uint32_t query_cell, uint32_t key_cell) const {
    const uint32_t seed_low = static_cast<uint32_t>(seed), seed_high = seed >> 32;
    RandomWords random = philox({{key_cell, seed_low + head, query_cell, seed_high + batch}});
    // Each score draws 7 bits. Rounding the threshold to 7 bits at random keeps the rate exact.
    const uint32_t dither = random.word[0] ^ random.word[1] ^ random.word[2] ^ random.word[3];
    const uint32_t carry_if_kept = ((threshold + (dither >> 8)) >> 24) * 0x01010101u;
    TE_UNROLL
    for (uint32_t& word : random.word) word = (word & 0x7F7F7F7Fu) + carry_if_kept;
    return random;
  }

  // Bit (query slot + 8 * key slot) is set where the score is kept.
  TE_HOST_DEVICE uint32_t cell_bits(uint32_t query_cell, uint32_t key_cell) const {
    const RandomWords signs = cell_signs(query_cell, key_cell);
    uint32_t bits = 0;
    TE_UNROLL
    for (int slot = 0; slot < 4; ++slot)
      bits |= signs.word[slot] >> (7 - slot) & 0x01010101u << slot;
    return bits;
  }

  TE_HOST_DEVICE bool keeps(uint32_t query, uint32_t key) const {
    return cell_bits(cell_of(query), cell_of(key)) >> (slot_of(query) + 8 * slot_of(key)) & 1;
  }
};

}  // namespace te_attn
