// Inner mini-batches as a pure function of (seed, draw, task, inner step), so that no engine, chunk
// size or thread count changes them.
#pragma once

#include "core/team.h"

namespace metaopt {

// The SplitMix64 finaliser (Steele, Lea and Flood, 2014) over a key and one more word.
METAOPT_INLINE uint64_t mix(uint64_t key, uint64_t word) {
  uint64_t z = key + (word + 1) * 0x9e3779b97f4a7c15u;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9u;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebu;
  return z ^ (z >> 31);
}

// The rows of one inner step. Steps take consecutive slices of a permutation of the support set,
// and a new permutation begins when too few rows are left for a slice.
class Minibatch {
 public:
  METAOPT_INLINE Minibatch(uint64_t key, int64_t task, int step, int support_rows, int batch_rows)
      : rows_(support_rows) {
    const int per_epoch = support_rows / batch_rows;
    first_ = step % per_epoch * batch_rows;
    const uint64_t epoch_key = mix(mix(key, task), step / per_epoch);
    for (int round = 0; round < kRounds; ++round) round_keys_[round] = mix(epoch_key, round);
    rotation_ = mix(epoch_key, kRounds) % rows_;
    // Multiply-xorshift mixes poorly on fewer than four bits.
    while ((uint32_t{1} << bits_) < rows_) ++bits_;
  }

  // A keyed bijection of [0, 2^bits) is applied until it lands on a row. The final rotation makes
  // every row exactly as likely in every place, so the mini-batch gradient is unbiased.
  METAOPT_INLINE int operator()(int place) const {
    const uint32_t mask = (uint32_t{1} << bits_) - 1;
    uint32_t row = first_ + place;
    do {
      for (const uint64_t key : round_keys_) {
        row = (row * (static_cast<uint32_t>(key) | 1) + static_cast<uint32_t>(key >> 32)) & mask;
        row ^= row >> (bits_ / 2);
      }
    } while (row >= rows_);
    row += rotation_;
    return row < rows_ ? row : row - rows_;
  }

 private:
  static constexpr int kRounds = 6;
  uint64_t round_keys_[kRounds];
  uint32_t rows_, first_, rotation_;
  int bits_ = 4;
};

// All the rows, where a Minibatch could be.
struct InOrder {
  METAOPT_INLINE int operator()(int place) const { return place; }
};

}  // namespace metaopt
