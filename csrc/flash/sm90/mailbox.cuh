// Passes values from each thread of one warpgroup to the same thread of another, one at a time.
#pragma once

#include "flash/sm90/sync.cuh"

namespace te_attn::flash::sm90 {

// Each side counts the messages that it has dealt with.
template <int kMostBytes>
class Mailbox {
 public:
  TE_DEVICE void init() { ring_.init(kGroupWarps, kGroupWarps); }

  template <typename Message>
  TE_DEVICE void send(uint32_t number, const Message& message) {
    uint2 words[kWordsIn<Message>];
    memcpy(words, &message, sizeof(message));
    ring_.acquire(number);
    TE_UNROLL
    for (int i = 0; i < kWordsIn<Message>; ++i) words_[i][threadIdx.x % kGroupThreads] = words[i];
    ring_.publish(number);
  }

  template <typename Message>
  TE_DEVICE Message receive(uint32_t number) {
    static_assert(sizeof(Message) <= kMostBytes);
    uint2 words[kWordsIn<Message>];
    ring_.wait(number);
    TE_UNROLL
    for (int i = 0; i < kWordsIn<Message>; ++i) words[i] = words_[i][threadIdx.x % kGroupThreads];
    ring_.release(number);
    Message message;
    memcpy(&message, words, sizeof(message));
    return message;
  }

 private:
  template <typename Message>
  static constexpr int kWordsIn = ceil_div(sizeof(Message), sizeof(uint2));

  uint2 words_[kMostBytes / sizeof(uint2)][kGroupThreads];
  Ring<1> ring_;
};

}  // namespace te_attn::flash::sm90
