// The sizes that the kernels of this folder share, and what start_order.cu finds out about a head.
#pragma once
#include <common/array.cuh>

constexpr int TILE = 64;                // the slots that are kept or skipped together
constexpr int REGROUPED_SAMPLES = 512;  // the sampled rows of a head whose tiles may be skipped
constexpr int SCREENED_SAMPLES = 64;    // those of them that show whether ranking its tiles is worth while
constexpr int LEVELS = 64;              // of a pair of tiles, and so of a head's threshold
constexpr int MOST_CHANNELS = 256;

// The slots hold the dense tokens, then the others that are not padding, and then the padding.
struct alignas(16) HeadSummary {
  int dense, valid;  // where the first two of these end
  int can_skip;      // false if the mask biases keys that count, or if few keys do
  int unused;
  float query_mean[MOST_CHANNELS], key_mean[MOST_CHANNELS];

  INLINE int valid_tiles() const { return ceil_div(ptx::load(&valid), TILE); }
};
