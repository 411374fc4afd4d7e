// Gives each tile of S its TileKind under the dense mask, and marks the keys that some query sees. Only elements inside
// the window and the block lists count. With FIND_BIASES it also finds the largest bias in each row and column, for
// find_weighted_keys.cu. A warp takes a tile.
#include <attention/mask_element.cuh>
#include <attention/tile_tables.cuh>
#include <common/numeric.cuh>
#include <common/warp.cuh>
#include <config.cuh>

// A lane loads WIDTH keys of a row, and ROW_LANES lanes cover the tile's width.
constexpr int WIDTH = 16 / sizeof(Mask), ROW_LANES = BLOCK_N / WIDTH, ROWS_AT_ONCE = 32 / ROW_LANES;
constexpr int LOADS_IN_FLIGHT = 4;

// A mask of the bits from `low` to `high`, both included, among the first WIDTH.
INLINE u32 bits_between(int low, int high) {
  return ((1u << clamp(high + 1, 0, WIDTH)) - 1) & ~0u << clamp(low, 0, WIDTH);
}

// A bit for each of a lane's WIDTH keys: whether some row sees it, and whether the mask hides or biases it in some row.
struct KeyBits {
  u32 visible = 0, touched = 0;

  // Returns the keys that this row sees.
  template <class Elements> INLINE u32 add(const Elements& elements, u32 in_window) {
    u32 unhidden = 0, changed = 0;
    UNROLL for (int i = 0; i < WIDTH; ++i) {
      unhidden |= u32(!hides<Mask>(elements[i])) << i;
      changed |= u32(bias_of<Mask>(elements[i]) != 0.f) << i;
    }
    visible |= unhidden & in_window;
    touched |= (changed | ~unhidden) & in_window;
    return unhidden & in_window;
  }
};

// The largest bias of each of a lane's WIDTH keys. A bias that hides its key never counts, so -inf stands for none.
struct KeyBiases {
  float largest[WIDTH];

  INLINE KeyBiases() {
    UNROLL for (float& bias : largest) bias = -infinity();
  }

  // Returns the largest among the lane's elements of this row.
  template <class Elements> INLINE float add(const Elements& elements, u32 visible) {
    float of_row = -infinity();
    UNROLL for (int i = 0; i < WIDTH; ++i) {
      const float bias = visible >> i & 1 ? elements[i] : -infinity();
      largest[i] = ptx::max_or_nan(largest[i], bias);
      of_row = ptx::max_or_nan(of_row, bias);
    }
    return of_row;
  }
};

INLINE void raise_bias(const Array& biases, const WorkTile& work, int token, float bias) {
  if (bias != -infinity()) ptx::atomic_max(at<u32>(biases, work.seq.batch, work.key_head, token), rank_of(bias));
}

extern "C" KERNEL(classify_mask_tiles, THREADS, 1, ClassifyMaskTilesParams) {
  int index = ptx::block_index();
  const int tile =
      pop_coordinate(index, ceil_div(params.key_tiles, THREADS / 32)) * (THREADS / 32) + ptx::thread_index() / 32;
  if (tile >= params.key_tiles) return;
  const int query_tile = pop_coordinate(index, params.tiling.query_tiles);
  const WorkTile work = work_tile_at(params.problem, params.tiling, query_tile, index);
  const SeqlenInfo& seq = work.seq;
  const int key = tile * BLOCK_N + lane_index() % ROW_LANES * WIDTH;
  int keys_end = seq.keys, valid_rows = work.queries;
  if (params.tile_lists.data) {
    TileList* list = tile_list_of(params.tile_lists, work);
    keys_end = list->end_of<BLOCK_N>(tile);
    valid_rows = ptx::load(&list->valid_rows);
    if (!keys_end) return;
  }
  const auto in_window = [&](int query) {
    const int end = min_of(seq.key_end(params.problem, query), keys_end);
    return bits_between(seq.key_begin(params.problem, query) - key, end - 1 - key);
  };

  KeyBits bits;
  KeyBiases biases;
  const auto add_row = [&](const auto& elements, int query) {
    const u32 visible = bits.add(elements, in_window(query));
    if constexpr (FIND_BIASES) {
      const float of_row = reduce_max<1, ROW_LANES / 2>(biases.add(elements, visible));
      if (lane_index() % ROW_LANES == 0) raise_bias(params.query_biases, work, query, of_row);
    }
  };
  // Rows are clamped to the last, since reading that again changes nothing. So the warp's lanes stay together.
  const int last = work.first_query + valid_rows - 1;
  for (int head = work.first_head; head < work.first_head + work.heads; ++head) {
    const u8* column = at(params.mask, seq.batch, head, 0, key);
    if (params.aligned && (tile + 1) * BLOCK_N <= params.problem.keys) {
      for (int first = work.first_query; first <= last; first += LOADS_IN_FLIGHT * ROWS_AT_ONCE) {
        const auto row = [&](int i) { return min_of(first + i * ROWS_AT_ONCE + lane_index() / ROW_LANES, last); };
        Vec<Mask, WIDTH> vecs[LOADS_IN_FLIGHT];
        UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
          vecs[i] = Vec<Mask, WIDTH>::load(column + row(i) * params.mask.token);
        UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) add_row(vecs[i], row(i));
      }
    } else {
      for (int first = work.first_query; first <= last; first += ROWS_AT_ONCE) {
        const int query = min_of(first + lane_index() / ROW_LANES, last);
        float elements[WIDTH];
        const u8* row = column + query * params.mask.token;
        UNROLL for (int i = 0; i < WIDTH; ++i)
          elements[i] = key + i < params.problem.keys ? Vec<Mask, 1>::load(row + i * params.mask.channel)[0] : 0.f;
        add_row(elements, query);
      }
    }
  }

  const bool any_visible = ptx::any(bits.visible), any_touched = ptx::any(bits.touched);
  if (lane_index() == 0)
    ptx::store<u8>(at(params.tile_kinds, seq.batch, work.head_tile, query_tile, tile),
                   !any_visible ? HIDDEN : any_touched ? MIXED : UNTOUCHED);
  if constexpr (FIND_BIASES) {
    UNROLL for (int i = 0; i < WIDTH; ++i) {
      const float of_key = reduce_max<ROW_LANES, 16>(biases.largest[i]);
      if (lane_index() < ROW_LANES) raise_bias(params.key_biases, work, key + i, of_key);
    }
  }
  if (!params.visible_keys.data) return;
  // Several tiles may mark one key, all with the same value.
  const u32 visible = reduce_lanes<ROW_LANES, 16>(bits.visible, [](u32 a, u32 b) { return a | b; });
  for (int i = lane_index() / ROW_LANES; i < WIDTH; i += ROWS_AT_ONCE)
    if (visible >> i & 1) ptx::store<u8>(at(params.visible_keys, seq.batch, work.key_head) + key + i, 1);
}
