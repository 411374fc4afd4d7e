// The one argument of each kernel around sparse attention. Python reads its structures from this file.
#pragma once
#include <types.cuh>

// Strides are in bytes. `data` is null for a tensor that the call does not have.
struct Strided {
  u8* data;
  i64 batch, head, token, channel;
};

// A block takes one band of rows of one head. Its threads lie 2^column_bits across a row, and the rest down.
struct Bands {
  int heads, count, size, column_bits;
};

struct TiledOperand {
  Strided from, to, means;
  Bands bands;  // one for each tile
  int tokens;
  int first_block, end_block;
};

struct TileTokens {
  TiledOperand first, second, third, fourth;
  const int* sources;  // each slot's token, or -1; null if the tokens are in order
  int tile_slots;
};

struct UntileTokens {
  Strided from, gate, coarse, to;
  Bands bands;
  const int* slots;  // each token's slot
  int tokens, slot_count, tile_slots;
};

struct JoinResults {
  Strided first, first_lse, second, second_lse, to;
  Bands bands;
  int tokens;
};

// Dense arrays with a row for each query tile of each head.
struct TileLists {
  const float* scores;
  int* indices;
  int* counts;
  i64 rows;
  int key_tiles;
};

struct SelectTop {
  TileLists lists;
  int kept;
};

struct SelectAbove {
  TileLists lists;
  const float* thresholds;
  float* biases;
  float bias, last_bias;  // of a skipped tile
  int query_tiles;
  int dense_keys_start, dense_keys_stop, dense_queries_start, dense_queries_stop;  // in tiles
};
