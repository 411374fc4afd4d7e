// Each kernel's one argument. Python reads its structures from this file, so it holds plain declarations only.
#pragma once
#include <types.cuh>

// Strides are in bytes. `data` is null for an array that the call does not have.
struct Array {
  u8* data;
  i64 batch, head, token, channel;
};

// A packed sequence. `keys` is negative if its offsets or its key length are out of range.
struct Span {
  int first_query, queries, first_key, keys;
};

// Query i sees key j when -left <= j - i - diagonal <= right.
struct Problem {
  const Span* spans;  // packed calls only: the sequences, between two spans for the rows before and after them
  const int* key_lengths;
  int span_count;
  int batch, key_heads, group;  // a group of query heads shares a key head
  int queries, keys, size, value_size;
  int left, right, bottom_right;
  int transposed;  // whether the fields above have the keys for queries, and the queries for keys
};

// Row r of a tile is query `r % 2^query_bits` of head `r >> query_bits`, both counted from the tile's first.
struct Tiling {
  int query_tiles, query_bits, tile_queries;
  int group_tiles, tile_heads;
  int splits, split_keys;
};

struct Forward {
  Problem problem;
  Tiling tiling;
  Array query, key, value, out;
  Array smooth;       // in training for fp4, the output that unrounded weights give
  Array lse;          // its channel is the split; in training for fp4, channel 1 is that of the output's divisor
  Array row_scales;   // for each query, the scale of its scores, what centring took from them, and its block scales
  Array key_bias;     // by batch and query head, for the keys of whole tiles
  Array tile_scales;  // for each key tile, a TileScales
  Array mask;
  Array tile_kinds;   // by batch, head tile, query tile and key tile
  Array tile_lists;   // by batch, head and query tile, a TileList
  Array slopes;       // by sequence and head
  const float* sinks;
  i64 split_bytes;    // between the outputs of two splits
  float scale, softcap;  // both times log2(e)
  int mask_aligned;      // whether the mask can be read 16 bytes at a time
  int mask_turned;       // or whether it can down its columns
  int units;   // of work: a tile, or a pair of tiles
  int paired;  // whether tile i goes with the i-th from the end, which evens out causal work
};

struct MappedForward {
  TensorMap query, key, value;
  Forward forward;
};

// A pass holds rows of two tensors still, and streams the other two past them as `forward.key` and `forward.value`.
struct Backward {
  Forward forward;
  Array row_values;   // beside `forward.query`: the output's gradient, or if transposed the values
  Array value_out;    // the values' gradient, if transposed
  Array statistics;   // by batch, head and tile of queries
  Array grad_key_bias;
  Array peaks;        // by batch, head, query and 32 keys: the largest weight up to those keys
  int statistics_tile;
};

struct MappedBackward {
  TensorMap query, row_values, key, value, statistics;
  Backward backward;
};

struct RowStatistics {
  Problem problem;
  Array out, grad_out, lse, grad_lse, statistics;
  int query_tiles;
  int aligned;
};

struct Prepare {
  Problem problem;
  Array query, key, value;
  Array query_out, key_out, value_out, row_scales, tile_scales;
  Array centres;  // by sequence and key head
  Array query_centres, key_bias;  // only for fp4
  Array seen;     // for each key, whether the mask shows it to any query
  const int* sources;  // for each token, the token of the inputs that it stands for, or -1 for zeros
  const int* query_sizes;  // the queries before the padding in each `block_size`
  int block_size, centre_size;
  float scale;    // times log2(e)
  int query_tiles, key_tiles;
  int aligned;    // whether the three inputs can be read 16 bytes at a time
};

// A group of heads of `from` adds up to one of `to`.
struct RestoreGradient {
  Array from, to;
  Array grad_key_bias, query_centres;
  float scale;
  int heads, group, tokens, size;
  int rotated;
};

struct Realign {
  Array from, to;
  const int* sources;
  int batch, heads, tokens, size;
  int aligned;
};

struct SurveyMask {
  Problem problem;  // with the dimensions that the mask lacks set to 1
  Tiling tiling;
  Array mask, tile_kinds, tile_lists, seen;
  int key_tiles;
  int aligned;
};

// The caller's tiles are called blocks, since each may be several of a kernel's.
struct ListTiles {
  Problem problem;  // with the dimensions that the caller's lists lack set to 1
  Tiling tiling;
  Array indices, counts;  // by batch, head and block of queries
  const int* key_sizes;
  const int* query_sizes;
  Array tile_lists, seen;
  int* entries;    // of all the lists
  int room;        // the most entries that a list can need
  Array chains;    // by batch, head and block of keys. Cleared, then written, and read if transposed
  Array links;     // one for each of `indices`, likewise
  u64* taken;      // cleared: how many of `entries` the transposed lists have taken
  int block_size, width;
  int lists;
};

struct Clear {
  u32* words;
  i64 count;
};

struct IndexSequences {
  const int* query_offsets;
  const int* key_offsets;
  const int* key_lengths;
  Span* spans;
  int sequences, queries, keys;
};

struct Merge {
  Array parts, part_lse, out, lse;
  const float* sinks;
  i64 split_bytes;
  int batch, heads, queries, value_size, splits;
};
