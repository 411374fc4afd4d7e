// Normalizes a thread's two rows, and stores them and their LSE.
#pragma once
#include <parts/sinks.cuh>
#include <parts/softmax.cuh>

// Every lane of the warp must call this, since neighbours trade elements to write whole 32-byte sectors.
INLINE void store_row(const Forward& p, u8* to, int channels, const Softmax& softmax, int r, float factor) {
  // A padding query may have left NaN in its row.
  const auto element = [&](int i) { return HAS_LISTS && factor == 0.f ? 0.f : softmax.out[slot(r, i)] * factor; };
  if constexpr (!WIDE_STORES) {
    UNROLL for (int i = 0; i < VALUE_SIZE / 4; ++i) {
      const int channel = first_column() + column(i);
      if (channel < channels) store_element<Output>(to + channel * p.out.channel, element(i));
    }
  } else if constexpr (SAME<Output, float>) {
    UNROLL for (int i = 0; i < VALUE_SIZE / 4; i += 2) {
      const int channel = first_column() + column(i);
      if (channel < channels)
        ptx::store(reinterpret_cast<Vector<float, 2>*>(to + 4 * channel), {element(i), element(i + 1)});
    }
  } else {
    const bool odd = lane_index() & 1;
    const int first = odd * 8 + (lane_index() & 2) * 2;
    UNROLL for (int i = 0; i < VALUE_SIZE / 4; i += 4) {
      const u32 near = ptx::pack<Output>(element(i), element(i + 1));
      const u32 far = ptx::pack<Output>(element(i + 2), element(i + 3));
      const u32 traded = ptx::shuffle_xor(odd ? near : far, 1);
      if (first + 4 * i < channels)
        ptx::store(reinterpret_cast<Vector<u32, 2>*>(to + 2 * first + 8 * i),
                   {odd ? traded : near, odd ? far : traded});
    }
  }
}

// With WHOLE_SUMS each thread has the sum of its rows, and not only of its own columns.
template <bool WHOLE_SUMS>
INLINE void store_rows(const Forward& p, const Work& work, int first_row, const Softmax& softmax) {
  const Sequence& sequence = work.sequence;
  UNROLL for (int r = 0; r < 2; ++r) {
    const Row row = work.row(p.tiling, first_row + 8 * r);
    const int token = sequence.first_query + row.query;
    float sum = WHOLE_SUMS ? softmax.sum[r] : sum_across_lanes<1, 2>(softmax.sum[r]);
    if (HAS_LISTS && first_row + 8 * r >= work.shown) sum = 0.f;
    if (sequence.bad) sum = not_a_number();
    float factor = sum == 0.f ? 0.f : ptx::reciprocal(sum);
    if (p.lse.data || p.sinks) {
      float lse = sum == 0.f ? -infinity() : softmax.top[r] + (ptx::log2(sum) - LIFT);
      if constexpr (PREPARED_KEYS && !HAS_SOFTCAP) lse += sum == 0.f ? 0.f : row_scale(p, work, row, 1);
      if (p.sinks) factor *= add_sink(lse, ptx::load(p.sinks + row.head));
      if (p.lse.data && row.exists && first_column() == 0)
        ptx::store(at<float>(p.lse, sequence.batch, row.head, token, work.split), lse * LN_2);
    }
    u8* to = at(p.out, sequence.batch, row.head, token) + work.split * p.split_bytes;
    store_row(p, to, row.exists ? p.problem.value_size : 0, softmax, r, factor);
  }
}
