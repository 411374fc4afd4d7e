// For each sampled query and KV tile: the tile's share of the row's weight, its term in a sketch of the row's output,
// and the weight of its pooled key. From these trace_errors.cu finds what skipping any set of tiles does to the row.
//
// The exact sample pass has given each row's LSE, so the softmax needs no maximum.
#include <tolerance/weigh.cuh>

// After K, a stage has each of the SKETCH_PARTS of the values' sketches, padded into different banks.
constexpr int SKETCH_PARTS = VALUE_SKETCHES * SKETCH_DIM / PART_DIM;
constexpr u32 PART_PITCH = TILE * sizeof(Bf16x8) + 32;
static_assert(K_BYTES + SKETCH_PARTS * PART_PITCH <= STAGE_BYTES, "the launch gives too little shared memory");
INLINE u32 v_at(u32 stage, int part, int key) { return stage + K_BYTES + part * PART_PITCH + key * sizeof(Bf16x8); }

extern "C" KERNEL(weigh_samples, THREADS, CTAS_PER_SM, RegroupParams) {
  Weighing own(params, REGROUPED_SAMPLES);
  if (!own.has_work()) return;
  const Head& head = own.head;
  const int lane = lane_index();
  // The rows of an M tile share a part, so they are far apart, and neighbouring samples meet different parts.
  const auto sample = [&](int i) { return (i % 2 * 8 + lane / 4) * (REGROUPED_SAMPLES / 16) + own.m_tile(i / 2); };
  // By a 32-bit offset, since there are no registers for a pointer to each row.
  using Pair = AlignedArray<u32, 2>;
  const auto pair_in = [&](const Array& array, int i, int pair) {
    return head.in<Pair>(array) + (u32(ptx::opaque(sample(i))) * (u32(array.token) / 8) + pair);
  };

  // P = exp2(s * scale + offset). Q takes the scale's sign, so that a score of -inf always hides its key.
  const float scale = ptx::max(ptx::abs(params.inputs.scale_log2), 0x1p-126f);
  float offset[2 * M_TILES];
  UNROLL for (int i = 0; i < 2 * M_TILES; ++i) {
    const int token = ptx::load(head.in<int>(params.sample_tokens, sample(i)));
    offset[i] = -ptx::load(head.in<float>(params.sample_lse, sample(i)));
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      Token<32> query = head.query<32>(token, true, 32 * chunk);
      UNROLL for (float& x : query.x) x = params.inputs.scale_log2 < 0 ? -x : x;
      offset[i] = ptx::fma(query.dot(Head::floats<32>(head.summary()->key_mean + 32 * chunk)), scale, offset[i]);
      own.q[i / 2][i % 2][chunk] = pack_eight(query.x);
    }
  }

  const auto load = [&](u32 stage, int tile) {
    const int thread = ptx::opaque(ptx::thread_index()), slot = tile * TILE + thread / 4;
    own.load_key(stage, slot);
    const Bf16x8* parts = head.in<Bf16x8>(params.value_sketches, slot) + thread % 4;
    UNROLL for (int i = 0; i < SKETCH_PARTS; i += 4)
      ptx::cp_async(v_at(stage, i + thread % 4, thread / 4), parts + i, 16);
  };
  Pair row_sums[M_TILES] = {};
  const auto weigh = [&](u32 stage, int tile, int valid_keys) {
    constexpr u32 BF16_ONES = 0x3F803F80;
    float acc_o[M_TILES][4] = {}, acc_sum[M_TILES][4] = {};
    NO_UNROLL for (int first = 0; first < TILE; first += 32) {
      u32 p[M_TILES][2][4];
      UNROLL for (int k = 0; k < 2; ++k) {
        Scores16 s;
        own.gemm_qk(s, stage, first + 16 * k, valid_keys, -infinity());
        UNROLL for (int i = 0; i < 4 * M_TILES; ++i) {
          const int m = i / 4, n = i / 2 % 2, r = i % 2;
          const auto weight = [&](int j) { return ptx::exp2(ptx::fma(s[m][n][2 * r + j], scale, offset[2 * m + r])); };
          p[m][k][i % 4] = ptx::pack<bf16>(weight(0), weight(1));
        }
      }
      UNROLL for (int m = 0; m < M_TILES; ++m) {
        u32 v[4];
        ptx::ldmatrix<true>(v, v_at(stage, own.m_tile(m) % SKETCH_PARTS, first + lane));
        UNROLL for (int k = 0; k < 2; ++k) {
          ptx::mma<bf16>(acc_o[m], p[m][k], v[2 * k], v[2 * k + 1]);
          ptx::mma<bf16>(acc_sum[m], p[m][k], BF16_ONES, BF16_ONES);
        }
      }
    }
    UNROLL for (int m = 0; m < M_TILES; ++m) {
      ptx::store(pair_in(params.sample_outputs, 2 * m, 4 * tile + lane % 4),
                 {ptx::pack<bf16>(acc_o[m][0], acc_o[m][1]), ptx::pack<bf16>(acc_o[m][2], acc_o[m][3])});
      if (tile % 4 == lane % 4) row_sums[m] = {ptx::as_bits(acc_sum[m][0]), ptx::as_bits(acc_sum[m][2])};
    }
  };
  own.for_each_tile(load, weigh, [&](int tile) {
    UNROLL for (int m = 0; m < M_TILES; ++m) ptx::store(pair_in(params.sample_weights, 2 * m, tile), row_sums[m]);
  });

  // The run's pooled keys make one more tile.
  const auto pooled = [&](int key) { return min_of(own.first_tile + key, own.end_tile - 1); };
  own.load_key(stage_of(own.end_tile), params.key_tiles * TILE + pooled(ptx::thread_index() / 4));
  cp_async_wait_and_sync();
  NO_UNROLL for (int first = 0; first < RUN_TILES; first += 16) {
    Scores16 s;
    own.gemm_qk(s, stage_of(own.end_tile), first);
    UNROLL for (int n = 0; n < 2; ++n) {
      const int key = first + 8 * n + lane % 4 * 2;
      UNROLL for (int i = 0; i < 2 * M_TILES; ++i) {
        Pair weights;
        UNROLL for (int j = 0; j < 2; ++j) {
          const float bias = ptx::load(head.in<float>(params.pooled_biases, pooled(key + j)));
          weights.at[j] = ptx::as_bits(ptx::exp2(ptx::fma(s[i / 2][n][i % 2 * 2 + j], scale, offset[i] + bias)));
        }
        ptx::store(pair_in(params.sample_pooled_weights, i, (own.first_tile + key) / 2), weights);
      }
    }
  }
}
