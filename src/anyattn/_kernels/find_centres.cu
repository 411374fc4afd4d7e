// The centre of each head's keys: the mean of an even sample of those that are seen. Any centre leaves the result
// exact, so a sample serves, and spares a pass over the keys.
#include <parts/token.cuh>
#include <config.cuh>

constexpr int SPAN = 32;  // the channels of one block
constexpr int SAMPLES = THREADS, WARPS = THREADS / 32;
constexpr u32 SAMPLE_AT = 4 * THREADS, SUMS_AT = SAMPLE_AT + 4 * SAMPLES;
static_assert(SUMS_AT + 4 * WARPS * SPAN <= SHARED_BYTES, "the launch gives too little shared memory");

// How many are seen of the 16 keys from `first`, which is a multiple of 16.
INLINE int seen_of_16(const SeenKeys& seen, int first) {
  int count = 0;
  if (first >= seen.begin && first + 16 <= seen.end) {
    const auto flags = ptx::load(reinterpret_cast<const Vector<u32, 4>*>(seen.by_mask + first));
    count = (flags.at[0] + flags.at[1] + flags.at[2] + flags.at[3]) * 0x01010101 >> 24;
  } else {
    NO_UNROLL for (int key = first; key < lesser(first + 16, seen.end); ++key) count += seen.has(key);
  }
  return count;
}

// Thread i writes the position of sample i to shared memory. Returns how many there are.
INLINE int choose_samples(const SeenKeys& seen, u32 shared) {
  const int thread = ptx::thread_index(), start = seen.begin / 16 * 16;
  const int stretch = ceil_div(seen.end - start, 16 * THREADS) * 16;
  const auto seen_in_stretch = [&](int i) { return ptx::load_shared<int>(shared + 4 * i); };
  int count = seen.end - seen.begin;
  if (seen.by_mask) {
    int own = 0;
    for (int i = 0; i < stretch; i += 16) own += seen_of_16(seen, start + thread * stretch + i);
    ptx::store_shared(shared + 4 * thread, own);
    ptx::sync_block();
    count = 0;
    for (int i = 0; i < THREADS; ++i) count += seen_in_stretch(i);
  }
  const int samples = lesser(count, SAMPLES);
  if (thread < samples) {
    int rank = int(i64(2 * thread + 1) * count / (2 * samples)), key = seen.begin + rank;
    if (seen.by_mask) {
      int i = 0;
      for (; rank >= seen_in_stretch(i); ++i) rank -= seen_in_stretch(i);
      for (key = start + i * stretch; rank >= seen_of_16(seen, key); key += 16) rank -= seen_of_16(seen, key);
      while (!seen.has(key) || rank-- > 0) ++key;
    }
    ptx::store_shared(shared + SAMPLE_AT + 4 * thread, key);
  }
  ptx::sync_block();
  return samples;
}

extern "C" KERNEL(find_centres, THREADS, 1, Prepare) {
  const int thread = ptx::thread_index();
  const u32 shared = ptx::shared_start();
  int index = ptx::block_index();
  const int first_channel = SPAN * take(index, ceil_div(p.problem.size, SPAN));
  const int head = take(index, p.problem.key_heads);
  const Sequence sequence = sequence_at(p.problem, index);
  const int samples = choose_samples(SeenKeys(p, sequence, head), shared);

  Token<SPAN> sum = {};
  UNROLL for (int first = 0; first < SAMPLES; first += THREADS / 4) {
    const int sample = first + thread / 4;
    const int position = sample < samples ? ptx::load_shared<int>(shared + SAMPLE_AT + 4 * sample) : 0;
    Token<SPAN> key;
    key.gather<Input>(p, p.key, sequence.batch, head, sequence.first_key + position, p.problem.size, sample < samples,
                      first_channel);
    // A NaN is for the rows that see its key, and must not reach the others through the centre.
    UNROLL for (int i = 0; i < sum.COUNT; ++i)
      sum.x[i] += ptx::abs(key.x[i]) <= LARGEST_FLOAT ? key.x[i] / SAMPLES : 0.f;
  }
  UNROLL for (int i = 0; i < sum.COUNT; ++i) {
    const float total = sum_across_lanes<4, 16>(sum.x[i]);
    if (lane_index() < 4) ptx::store_shared(shared + SUMS_AT + 4 * (thread / 32 * SPAN + sum.channel(i)), total);
  }
  ptx::sync_block();
  if (thread >= SPAN) return;
  float total = 0.f;
  UNROLL for (int warp = 0; warp < WARPS; ++warp)
    total += ptx::load_shared<float>(shared + SUMS_AT + 4 * (warp * SPAN + thread));
  const float mean = total * (SAMPLES * ptx::reciprocal(float(greater(samples, 1))));
  ptx::store(at<float>(p.centres, sequence.number, head) + first_channel + thread, mean);
}
