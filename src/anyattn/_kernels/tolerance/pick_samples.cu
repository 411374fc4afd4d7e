// Chooses the rows on which a head is judged, in ascending order, and starts its Verdict. A CTA takes a head of a
// sequence, and a thread a row.
#include <prepare/sample.cuh>
#include <tolerance/summary.cuh>
#include <tolerance/verdict.cuh>
#include <config.cuh>

constexpr int SAMPLES = THREADS;
static_assert(Sample<SAMPLES>::SMEM_BYTES <= SMEM_BYTES, "the launch gives too little shared memory");

// One of `total` things from the i-th of `count` equal runs. Where it lies in its run is hashed, since a fixed place
// would meet the same part of each tile, or the same column of a picture.
INLINE int from_run(int i, int count, int total) {
  u32 hash = u32(i + 1) * 0x9E3779B9u;
  hash = (hash ^ hash >> 15) * 0x85EBCA6Bu;
  return int((i64(i) * total + i64(u64(hash) * total >> 32)) / count);
}

// The rows of a query tile share a block list, so the samples are whole tiles of the loops.
INLINE int row_of_blocks(int queries, int block_size) {
  const int rows = min_of(block_size, 128), thread = ptx::thread_index();
  return min_of(from_run(thread / rows, SAMPLES / rows, queries / rows) * rows + thread % rows, queries - 1);
}

extern "C" KERNEL(pick_samples, THREADS, 1, PickSamplesParams) {
  const QuantizeParams& inputs = params.inputs;
  int index = ptx::block_index();
  const int head = pop_coordinate(index, inputs.problem.key_heads), thread = ptx::thread_index();
  const SeqlenInfo seq = seqlen_at(inputs.problem, index);

  int position, token;
  bool is_sampled = true;  // A sequence that is shorter than its sample runs exact.
  if (params.summaries.data) {
    const bool ordered = inputs.query_order.data;
    const int slots = ordered ? ptx::load(&at<HeadSummary>(params.summaries, index, head)->valid) : seq.queries;
    position = from_run(thread, SAMPLES, slots), is_sampled = slots >= SAMPLES;
    token = ordered ? ptx::load(at<int>(inputs.query_order, index, head, position)) : position;
  } else if (inputs.block_size) {
    token = position = row_of_blocks(seq.queries, inputs.block_size);
  } else {
    const Sample<SAMPLES> sample(VisibleTokens::unpadded_queries(inputs, seq, head), ptx::shared_start(),
                                 [](int i, int count, int total) { return from_run(i, count, total); });
    position = sample.position(thread), token = seq.first_query + position;
    is_sampled = sample.count == SAMPLES;
  }
  ptx::store(at<int>(params.positions, index, head, thread), position);
  ptx::store(at<int>(params.tokens, index, head, thread), token);
  if (thread == 0)
    ptx::store(at<Verdict>(params.verdicts, index, head), Verdict{0, 0, is_sampled ? 0 : params.last_method});
}
