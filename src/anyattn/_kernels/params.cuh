// The one argument of each kernel. Python parses this file (`_jit/structs.py`) and fills the fields by name, so it
// holds plain declarations only. A field that Python does not set is zero. A name that ends in `_log2` is the call's
// number times log2(e), because the kernels use exp2.
#pragma once
#include <types.cuh>

// A 4-D tensor, with strides in bytes. A stride of 0 broadcasts. `data` is null for a tensor that the call lacks.
struct Array {
  u8* data;
  i64 batch, head, token, channel;
};

// One sequence of a packed (varlen) call. `keys` is negative if its offsets or its key length are out of range.
struct Span {
  int first_query, queries, first_key, keys;
};

// The call's extents. Query i sees key j when -window_left <= j - i - diagonal <= window_right, where the diagonal is
// `keys - queries` if `bottom_right`, and otherwise 0. A causal call has `window_right` 0. An open side is
// `queries + keys`.
struct Problem {
  const Span* spans;  // packed calls only: the sequences, between two spans for the rows before and after them
  const int* key_lengths;
  int span_count;
  int batch, key_heads, group;  // `group` query heads share each KV head
  int queries, keys, head_dim, head_dim_v;
  int window_left, window_right, bottom_right;
  int transposed;  // in the dK/dV pass, where the fields above have queries and keys swapped
};

// How queries and heads map to the BLOCK_M rows of a tile. Row r is query `r % 2^query_bits` of head
// `r >> query_bits`, both counted from the tile's first. Only decoding and paged calls pack several heads of a group
// into a tile, and only decoding splits the keys. Paged calls divide by `tile_queries`, and have no `query_bits`.
struct Tiling {
  int query_tiles, query_bits, tile_queries;
  int group_tiles, tile_heads;  // tiles across the heads of a group, and heads in a tile
  int splits, split_keys;
  int first_tile_lacks;  // so many queries, so that the last tile, the longest under a causal mask, is full
};

// In a call with a tolerance, a launch serves the heads whose Verdict names this method, and otherwise all.
struct HeadFilter {
  Array verdicts;  // by sequence and query head
  int method;
};

// Dropout numbers the queries of the whole call, by batch entry, head and token. See `_mods/dropout.py`.
struct DropoutParams {
  const i64* seed;  // two numbers: for the queries, and for the keys
  u32 first_query, batch_queries, head_queries;
  u32 threshold;
  float keep_scale;
};

// ---- The main loops

struct FwdParams {
  Problem problem;
  Tiling tiling;
  Array query, key, value, out;
  Array out_unrounded;  // QAT: the output that unrounded P gives, which the backward pass takes for O
  Array lse;            // its channel is the split. QAT: channel 1 is the log of the output's divisor
  Array row_scales;     // quantized Q: for each query, the floats that `RowScale` names
  Array key_bias;       // fp4 and QAT: mean(Q) . K, by batch and query head, for the keys of whole tiles
  Array tile_scales;    // quantized K or V: a TileScales for each KV tile
  Array mask;
  Array tile_kinds;     // with a mask: a TileKind by batch, head tile, query tile and KV tile
  Array tile_lists;     // block-sparse: a TileList by batch, head and query tile
  Array alibi_slopes;   // by sequence and head
  const float* sinks;   // by head
  DropoutParams dropout;
  i64 split_bytes;      // between the partial outputs of two splits
  float scale_log2, softcap_log2;
  int mask_aligned;          // whether the mask can be read 16 bytes at a time along a tile's rows
  int mask_columns_aligned;  // dK/dV pass: whether it can down a tile's columns
  int work_tiles;
  int starts_early;  // backward: whether the launch before is another pass, which this one need not wait for
  int whole_tiles, pieces;  // each work tile after the whole ones is one of `pieces` of a tile. See scheduler.cuh
  int section_heads;  // 0, or under a one-sided window the heads whose tiles run in order of length. See scheduler.cuh
  u32* tiles_taken;   // null, or cleared: the scheduler's counter. See scheduler.cuh
  HeadFilter filter;
  Array sample_positions;  // a sample pass: by sequence and head, where each of its `samples` queries really lies
  Array query_order;       // REGROUPED: the row of the output for each query, unless they keep their places
  int samples;
  int first_pooled_tile;   // REGROUPED: from here on the keys are pooled, and `mask` has a row for each query tile
};

// A paged call's page numbers, with a row for each sequence.
struct PageTable {
  const int* numbers;
  i64 stride;  // between rows, in elements
  int pages;   // in each pool
};

struct FwdTmaParams {
  TensorMap query, key, value;
  TensorMap key_zeros, value_zeros;  // paged: for the boxes that have no valid row. See kv_source.cuh
  FwdParams fwd;
  PageTable page_table;
};

// The names are those of the dQ pass, which keeps Q and dO in shared memory and streams K and V past them. The dK/dV
// pass swaps the roles: `fwd.query` is K, `grad_out` is V, `fwd.key` is Q and `fwd.value` is dO.
struct BwdParams {
  FwdParams fwd;        // `fwd.out` is dQ, or dK
  Array grad_out;
  Array grad_value;     // written by the dK/dV pass
  Array row_stats;      // by batch, head and slot: see row_stats.cuh
  Array row_shifts;     // with an additive mask, by batch, head and query: 0, or the maximum that its LSE leaves out
  u32* any_shift;       // whether one of those is not 0. See shift_rows.cu
  Array grad_key_bias;  // QAT by nvfp4-v1
  Array running_max;    // QAT by FastVideo's recipe, by batch, head, query and 32 keys: the largest P up to those keys
  Array dq_sums;        // SUMS_DQ, by batch, head and slot: a tile of dQ in fp32, in the order of the registers
  Array dq_turns;       // likewise, cleared: how many tiles of keys have added to it
  Array dq_lists;       // SUMS_DQ with blocks: the TileList of each such tile
};

struct BwdTmaParams {
  TensorMap query, grad_out, key, value;
  BwdParams bwd;
};

struct MaskGradParams {
  BwdParams bwd;  // `bwd.fwd.out` is the mask's gradient. A stride of 0 there is a dimension to sum over
  Array partial;  // with several splits: the sum of those so far, in fp32
  u32* turns;     // with several splits, cleared: for each tile of the gradient, how many have added to it
  int key_tiles;
  int grad_tiles, terms, splits;  // each tile of the gradient is the sum of `terms` tiles of dS
};

// ---- prepare/

struct IndexSequencesParams {
  const int* query_offsets;
  const int* key_offsets;
  const int* key_lengths;
  Span* spans;
  int sequences, queries, keys;
};

struct IndexPagesParams {
  Problem problem;  // its `keys` are all that a row of the table holds
  PageTable table;
  const int* query_offsets;
  const int* key_offsets;  // their differences are the lengths, unless `problem` has `key_lengths`
  Span* spans;
  int page_size;
};

// New tokens of K or of V, and the pool that they go to, whose `batch` is the page.
struct NewTokens {
  Array tokens, pool;
  int heads, chunks;  // a row is `chunks` times 16 bytes
};

struct AppendToPagesParams {
  NewTokens key, value;
  PageTable table;
  const int* offsets;  // of each sequence's new tokens
  const int* lengths;
  int* new_lengths;
  int tokens, sequences, page_size;
  int capacity;  // the tokens that a row of the table holds
};

struct ClearParams {
  u32* words;
  i64 count;
};

// A "block" is a tile of the caller's `Blocks`. It may be several of a kernel's tiles.
struct ListTilesParams {
  Problem problem;  // with the dimensions that the caller's lists lack set to 1
  Tiling tiling;
  Array indices, counts;  // the caller's lists, by batch, head and block of queries
  const int* key_sizes;
  const int* query_sizes;
  Array tile_lists, visible_keys;
  int* entries;       // of all the tile lists
  int max_entries;    // of one tile list
  Array chains;       // by batch, head and block of keys. Cleared, written for the dQ pass, and read for the dK/dV pass
  Array links;        // one for each of `indices`, likewise
  u64* entries_used;  // cleared: how many of `entries` the transposed lists have taken
  int block_size, width;  // `width` is the length of a row of `indices`
  int lists;
};

struct ClassifyMaskTilesParams {
  Problem problem;  // with the dimensions that the mask lacks set to 1
  Tiling tiling;
  Array mask, tile_kinds, tile_lists, visible_keys;
  Array query_biases, key_biases;  // cleared: the `rank_of` the largest bias in each row and in each column
  int key_tiles;
  int aligned;  // whether the mask can be read 16 bytes at a time
};

// Also the argument of the kernels that gather statistics for the quantizing ones.
struct QuantizeParams {
  Problem problem;  // with balanced Q and K it has no groups, but a KV head for each query head
  int kv_repeat;    // how many of `problem`'s KV heads read each head of the caller's K and V
  int value_share;  // how many of them share each head of `value_out`
  Array query, key, value;
  Array query_out, key_out, value_out, row_scales, tile_scales;
  Array key_means;              // by sequence and KV head, unless Q and K are balanced
  Array key_ranges, balances;   // if they are: a Range for each split and channel, and a Balance, likewise
  Array query_means, key_bias;  // fp4 and QAT only
  Array visible_keys;           // a byte for each key: whether the mask and the block lists show it to any query
  Array weighted_keys;          // the same, less the keys that find_weighted_keys drops
  const int* sources;           // a gather: for each token, its index in the inputs, or -1 for zeros
  const int* query_sizes;       // the valid queries in each `block_size`
  int block_size, padded_head_dim;
  float scale_log2;
  int query_runs, key_runs, value_ctas;
  int run_tiles;   // in the quantizers, the tiles that a CTA takes in turn. It is 1 in a packed call
  int key_splits;  // in key_ranges, the CTAs that share a head's keys
  int aligned;     // whether the three inputs can be read 16 bytes at a time
  HeadFilter filter;
  Array query_order, key_order;  // null, or by batch and head: the token that each slot of the outputs takes
};

struct FindWeightedKeysParams {
  QuantizeParams quantize;
  Array query_biases, key_biases;  // from classify_mask_tiles
  Array distance_slopes;           // by sequence and head: the most that a mod adds for each token of distance
};

struct RealignParams {
  Array from, to;
  Array sources;  // null, or for each token of `to` its index in `from`, or -1 for zeros
  HeadFilter filter;
  int batch, heads, tokens, head_dim;
  int head_repeat;  // how many heads of `to` read each head of `from`
  int aligned;
};

struct CombineSplitsParams {
  Array out_partial, lse_partial, out, lse;
  const float* sinks;
  i64 split_bytes;
  int batch, heads, queries, head_dim_v, splits;
};

struct BwdPreprocessParams {
  Problem problem;
  Array out, grad_out, lse, grad_lse, row_stats;
  u32* counters;   // null, or to be cleared: `dq_turns`, and then `tiles_taken`
  u32* any_shift;  // null, or to be cleared
  int query_tiles;
  int aligned;
};

struct ZeroKeyPaddingParams {
  Problem problem;
  Array grad_key, grad_value;
};

struct BwdPostprocessParams {
  Problem problem;
  Tiling tiling;
  Array dq_sums, dq_turns, dq_lists, grad_query;
  float scale;
};

// `group` heads of `from` add up to one head of `to`.
struct QatBwdPostprocessParams {
  Array from, to;
  Array grad_key_bias, query_means;
  float scale;
  int heads, group, tokens, head_dim;
  int rotated;
};

// ---- tolerance/

struct MarkTokensParams {
  u8* flags;
  int start, stop;
};

// The argument of the kernels that regroup a head's tokens and weigh its tiles. The arrays are by batch and query head.
// A "slot" is a place in the new order, and a tile is TILE slots.
struct RegroupParams {
  QuantizeParams inputs;    // with a KV head for each query head
  Array mask;
  const u8* dense_tokens;   // null, or a byte for each token
  Array summaries;          // a HeadSummary
  Array order, next_order;  // the token in each slot, before and after a launch
  Array key_sketches;       // by token
  Array bins;               // a byte for each slot
  Array pooled_keys, pooled_values, pooled_biases, pooled_visible, pooled_norms;  // by KV tile
  Array pooled_sketches;    // by four KV tiles, channel, and KV tile of the four
  Array centred_keys;       // by slot, and after the last slot by KV tile, in bf16
  Array value_sketches;     // by slot
  Array mean_queries;       // by query tile, scaled, in bf16
  Array tile_scores;        // by query tile and KV tile: the mean query's LSE
  Array tile_wants;         // likewise, from weigh_queries
  Array levels;             // by query tile and KV tile, a byte
  Array sample_positions, sample_tokens, sample_lse;      // by sampled row
  Array sample_norms, screened_norms;                     // likewise: a screening copies those of its rows
  Array sample_pooled_weights;                            // by sampled row and KV tile
  Array sample_weights, sample_outputs;  // likewise, but the words of rows i and i + 256 alternate, to fill sectors
  Array skip_errors, skipped_tiles, pooled_outputs;       // by sampled row and threshold
  int query_tiles, key_tiles;
  int depth;  // in split_groups: each head has 2^depth groups
};

struct PickSamplesParams {
  QuantizeParams inputs;  // with a KV head for each query head, and with the orders if there are any
  Array summaries;        // null unless the tokens are regrouped
  Array verdicts, positions, tokens;
  int last_method;
};

// One sample pass's results, by sequence, head and sampled row, for each split of the keys.
struct SampleResults {
  Array out, lse;
};

struct CompareRowsParams {
  HeadFilter filter;
  SampleResults exact, lossy;  // `lossy` may be null
  Array norms, rounding_errors;
  Array lse;  // of the exact rows, in base 2
  const float* sinks;
  i64 split_bytes;
  int heads, samples, splits, head_dim_v;
};

struct JudgeHeadsParams {
  HeadFilter filter;
  Array norms, rounding_errors;  // by sampled row, squared
  Array summaries, skip_errors, skipped_tiles, pooled_outputs;  // null for a dense method
  float tolerance;
  float exact_error;   // the relative error that exact arithmetic has in this dtype
  float pooled_error;  // that of a pooled key's term in this method
  int is_lossy;
  int next_method;     // for a head that this one does not suit
  int heads, samples;
};

struct ListKeptTilesParams {
  HeadFilter filter;
  Array summaries, pooled_biases;
  Array levels;  // null for the one list of a sample pass, which keeps every tile
  Array tile_lists, entries;
  Array biases;  // by query tile and pooled key, in base 2
  int heads, queries, query_tiles, first_pooled_key;
};

// ---- sparse/

// A CTA takes one of the `count` chunks of rows of one head. Its threads lie 2^column_bits across a row, and the rest
// down.
struct RowChunks {
  int heads, count, head_dim, column_bits;
};

struct TiledOperand {
  Array from, to, means;
  RowChunks chunks;  // one for each tile
  int tokens;
  int first_cta, end_cta;
};

struct TileTokensParams {
  TiledOperand first, second, third, fourth;
  const int* sources;  // each slot's token, or -1; null if the tokens are in order
  int tile_slots;
};

struct UntileTokensParams {
  Array from, gate, coarse, to;
  RowChunks chunks;
  const int* slots;  // each token's slot
  int tokens, slot_count, tile_slots;
};

struct JoinResultsParams {
  Array first, first_lse, second, second_lse, to;
  RowChunks chunks;
  int tokens;
};

// Dense arrays with a row for each query tile of each head.
struct ScoredLists {
  const float* scores;
  int* indices;
  int* counts;
  i64 rows;
  int key_tiles;
};

struct SelectTopParams {
  ScoredLists lists;
  int kept;
};

struct SelectAboveParams {
  ScoredLists lists;
  const float* thresholds;
  float* biases;
  float bias, last_bias;  // of a skipped tile
  int query_tiles;
  int dense_keys_start, dense_keys_stop, dense_queries_start, dense_queries_stop;  // in tiles
};
