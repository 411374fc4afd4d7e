// Attention within each KV tile on its own, in bf16, for two kinds of row:
//
//   a mean of queries     its LSE in each KV tile, by which rank_tiles.cu orders them
//   a sampled query       the same, the sketch of its output in each, and its score for each pooled key. From these
//                         trace_errors.cu finds what skipping any set of tiles does to the row
//
// A CTA takes CTA_ROWS rows against a run of up to TILE KV tiles, and then that run's tile of pooled keys.
#include <tolerance/head.cuh>

constexpr int CTA_ROWS = THREADS / 2, SAMPLE_CTAS = REGROUPED_SAMPLES / CTA_ROWS, CHUNKS = HEAD_DIM / 32;
static_assert(THREADS == 4 * TILE, "a quad loads a key");

// Shared memory, for each of two stages: K as B operands, by chunk of 32 channels and thread, and then each quarter of
// the CTA's sketch of the values, padded into different banks. A row is measured on one quarter.
constexpr u32 K_BYTES = CHUNKS * THREADS * sizeof(Bf16x8), QUARTER_PITCH = TILE * sizeof(Bf16x8) + 32;
constexpr u32 STAGE_BYTES = K_BYTES + 4 * QUARTER_PITCH, MEAN_AT = 2 * STAGE_BYTES;
static_assert(MEAN_AT + 4 * HEAD_DIM <= SMEM_BYTES, "the launch gives too little shared memory");

struct Stage {
  u32 base;

  INLINE explicit Stage(int step) : base(ptx::shared_start() + step % 2 * STAGE_BYTES) {}
  INLINE u32 k(int chunk, int thread) const { return base + (chunk * THREADS + thread) * sizeof(Bf16x8); }
  INLINE u32 v(int quarter, int key) const { return base + K_BYTES + quarter * QUARTER_PITCH + key * sizeof(Bf16x8); }

  // Centred, since bf16 would lose a key's differences from the others under a large mean.
  INLINE void store_key(Token<HEAD_DIM> key) const {
    key.with_floats([](int channel) { return ptx::load_shared<Floats4>(ptx::shared_start() + MEAN_AT + 4 * channel); },
                    [](float& x, float mean) { x -= mean; });
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
      ptx::store_shared(k(chunk, ptx::thread_index()), pack_eight(key.x + 8 * chunk));
  }
};

// The two rows of a thread.
struct Rows {
  const Head& head;
  bool sampled;
  int index[2];  // of the sample, or of the mean
  Bf16x8 q[2][CHUNKS];
  float s[TILE / 8][4];  // s[n][2 r + j] is for row r and key 8 n + 2 (lane % 4) + j

  // Sample i goes to warp i % 32 of the sampling CTAs, so that neighbouring samples meet different quarters.
  INLINE Rows(const Head& head, int cta) : head(head), sampled(cta < SAMPLE_CTAS) {
    const RegroupParams& params = head.params;
    const int warp = (sampled ? cta : cta - SAMPLE_CTAS) * (THREADS / 32) + ptx::thread_index() / 32;
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = lane_index() / 4 + 8 * r;
      index[r] = sampled ? row * (REGROUPED_SAMPLES / 16) + warp : min_of(16 * warp + row, 2 * params.query_tiles - 1);
      Token<HEAD_DIM> query;
      if (sampled) query = head.query<HEAD_DIM>(ptx::load(head.in<int>(params.sample_tokens, index[r])), true);
      else query.load<Input>(head.in(params.mean_queries, index[r]), sizeof(Input), HEAD_DIM, true);
      UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) q[r][chunk] = pack_eight(query.x + 8 * chunk);
    }
  }

  INLINE void gemm_qk(Stage stage) {
    UNROLL for (int n = 0; n < TILE / 8; ++n) {
      UNROLL for (float& x : s[n]) x = 0.f;
      UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
        mma_tokens(s[n], q[0][chunk], q[1][chunk], ptx::load_shared<Bf16x8>(stage.k(chunk, 32 * n + lane_index())));
      UNROLL for (float& x : s[n]) x *= head.params.inputs.scale_log2;
    }
  }

  INLINE void weigh(Stage stage, int tile, int valid_keys) {
    const RegroupParams& params = head.params;
    const int lane = lane_index();
    if (valid_keys < TILE) {
      UNROLL for (int i = 0; i < TILE / 2; ++i)
        if (i / 4 * 8 + lane % 4 * 2 + i % 2 >= valid_keys) s[i / 4][i % 4] = -infinity();
    }
    float sums[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      float max = -FLOAT_MAX, sum = 0.f;
      UNROLL for (auto& four : s) max = ptx::max(max, ptx::max(four[2 * r], four[2 * r + 1]));
      max = reduce_max<1, 2>(max);
      UNROLL for (int i = 0; i < TILE / 4; ++i)
        sum += s[i / 2][2 * r + i % 2] = ptx::exp2(s[i / 2][2 * r + i % 2] - max);
      sums[r] = reduce_sum<1, 2>(sum);
      float* lse = sampled ? head.in<float>(params.sample_lse, index[r]) : head.in<float>(params.tile_scores, index[r]);
      if (lane % 4 == 0) ptx::store(lse + tile, max + ptx::log2(sums[r]));
    }
    if (!sampled) return;

    float acc_o[4] = {};
    UNROLL for (int first = 0; first < TILE; first += 32) {
      u32 b[4];
      ptx::ldmatrix<true>(b, stage.v(ptx::thread_index() / 32 % 4, first + lane));
      UNROLL for (int half = 0; half < 2; ++half) {
        const auto p = [&](int n, int r) {
          const float* four = s[first / 8 + 2 * half + n];
          return ptx::pack<bf16>(four[2 * r], four[2 * r + 1]);
        };
        ptx::mma<bf16>(acc_o, {p(0, 0), p(0, 1), p(1, 0), p(1, 1)}, b[2 * half], b[2 * half + 1]);
      }
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      const float factor = ptx::reciprocal(sums[r]);
      ptx::store(head.in<u32>(params.sample_outputs, index[r]) + 4 * tile + lane % 4,
                 ptx::pack<bf16>(acc_o[2 * r] * factor, acc_o[2 * r + 1] * factor));
    }
  }

  INLINE void store_pooled_scores(int first_tile) const {
    const int first = first_tile + lane_index() % 4 * 2;
    UNROLL for (int i = 0; i < TILE / 4; ++i) {
      float* to = head.in<float>(head.params.sample_pooled_scores, index[i % 2]) + first + i / 2 * 8;
      ptx::store(reinterpret_cast<AlignedArray<float, 2>*>(to), {s[i / 2][i % 2 * 2], s[i / 2][i % 2 * 2 + 1]});
    }
  }
};

extern "C" KERNEL(weigh_tiles, THREADS, CTAS_PER_SM, RegroupParams) {
  const int thread = ptx::thread_index();
  int index = ptx::block_index();
  const int cta = pop_coordinate(index, SAMPLE_CTAS + ceil_div(2 * params.query_tiles, CTA_ROWS));
  const int first_tile = TILE * pop_coordinate(index, ceil_div(params.key_tiles, TILE));
  const Head head(params, index);
  const HeadSummary* summary = head.summary();
  const int valid = ptx::load(&summary->valid), end_tile = min_of(first_tile + TILE, summary->valid_tiles());
  if (!ptx::load(&summary->can_skip) || first_tile >= end_tile) return;

  if (thread < HEAD_DIM)
    ptx::store_shared(ptx::shared_start() + MEAN_AT + 4 * thread, ptx::load(summary->key_mean + thread));
  Rows rows(head, cta);
  int token = head.token_in(first_tile * TILE + thread / 4);
  ptx::sync_block();

  NO_UNROLL for (int tile = first_tile; tile < end_tile; ++tile) {
    const Stage stage(tile);
    const int slot = tile * TILE + thread / 4, own_token = token;
    if (tile + 1 < end_tile) token = head.token_in(slot + TILE);
    Bf16x8 sketch = {};
    if (rows.sampled)
      sketch = ptx::load(head.in<Bf16x8>(params.value_sketches, slot) + cta % VALUE_SKETCHES * 4 + thread % 4);
    stage.store_key(head.key<HEAD_DIM>(own_token, slot < valid));
    ptx::store_shared(stage.v(thread % 4, thread / 4), sketch);
    ptx::sync_block();
    rows.gemm_qk(stage);
    rows.weigh(stage, tile, valid - tile * TILE);
  }
  if (!rows.sampled) return;

  Token<HEAD_DIM> pooled;
  const int own_tile = min_of(first_tile + thread / 4, end_tile - 1);
  pooled.load<Input>(head.in(params.pooled_keys, own_tile), sizeof(Input), HEAD_DIM, true);
  Stage(end_tile).store_key(pooled);
  ptx::sync_block();
  rows.gemm_qk(Stage(end_tile));
  rows.store_pooled_scores(first_tile);
}
