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

// Philox4x32 (Salmon et al., 2011), with the 7 rounds that they found to pass BigCrush. Its key
// is fixed, which makes the round keys constants; the seed goes into the counter instead.
TE_HOST_DEVICE RandomWords philox(RandomWords counter) {
  uint32_t key_low = 0x243F6A88u, key_high = 0x85A308D3u;
  TE_UNROLL
  for (int round = 0; round < 7; ++round) {
    const uint64_t first = uint64_t{0xD2511F53u} * counter.word[0];
    const uint64_t second = uint64_t{0xCD9E8D57u} * counter.word[2];
    counter = {{static_cast<uint32_t>(second >> 32) ^ counter.word[1] ^ key_low,
                static_cast<uint32_t>(second),
                static_cast<uint32_t>(first >> 32) ^ counter.word[3] ^ key_high,
                static_cast<uint32_t>(first)}};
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
