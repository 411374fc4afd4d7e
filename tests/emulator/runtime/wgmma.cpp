// wgmma. The card may read the operands at any time from the issue to the wait, so they are read at both, and must
// agree. Between the two, the accumulator's registers hold a marker, and its values are kept here.
#include <runtime/tensor_core.h>

namespace emulator {
namespace {

// A signalling NaN, so that even arithmetic which keeps a NaN's payload changes it.
constexpr u32 IN_FLIGHT = 0x7FA5A5A5;

struct Descriptor {
  u32 start, leading, stride, width;

  explicit Descriptor(u64 bits)
      : start((bits & 0x3FFF) << 4), leading((bits >> 16 & 0x3FFF) << 4), stride((bits >> 32 & 0x3FFF) << 4),
        width(bits >> 62 ? 256 >> (bits >> 62) : 16) {
    if (bits >> 49 & 7) fail("wgmma's descriptor %#llx has a base offset, which is not emulated", bits);
  }

  // The address of 16 bytes: one half of a row's depth.
  u32 of_row(int row, int half) const {
    return swizzle(start + row / 8 * stride + row % 8 * width + half * (width == 16 ? leading : 16), width);
  }

  // The address of 16 bytes of a transposed operand: 8 columns at one depth.
  u32 of_columns(int depth, int column) const {
    if (width == 16) return start + column / 8 * stride + depth / 8 * leading + depth % 8 * 16;
    const u32 panel = 2 * column / width, byte = 2 * column % width;
    return swizzle(start + panel * leading + depth / 8 * stride + depth % 8 * width + byte, width);
  }
};

struct Piece { u32 words[4]; };

struct Wgmma {
  WgmmaForm form;
  Thread issuer;
  u32 warps_begun = 0;
  bool continues_chain = false;
  Wgmma* next_in_chain = nullptr;
  u32* registers[128];
  std::vector<u32> sums;  // [warp][column][row], held by the first of a chain that is in flight
  u32 a_words[4][128];    // as multiply_add wants them
  Piece a_pieces[4][32], b_pieces[2 * MAX_COLUMNS];

  Wgmma(const WgmmaForm& form) : form(form), issuer(*current) {}
};

// wgmmas are numbered in the order of their issue.
struct Warpgroup {
  std::deque<Wgmma> in_flight;
  int landed;
};
struct WarpProgress {
  std::vector<int> group_ends;
  int awaited_end;
  bool fenced;
};
Warpgroup warpgroups[MAX_WARPS / 4];
WarpProgress progress[MAX_WARPS];
int issued[MAX_THREADS];

// Both call visit(index, address) for each 16 bytes of the operand.
template <class Visit> void visit_a(const WgmmaForm& form, int warp, Visit visit) {
  const Descriptor a(form.a);
  for (int i = 0; i < 32; ++i) visit(i, a.of_row(16 * warp + i / 2, i % 2));
}
template <class Visit> void visit_b(const WgmmaForm& form, Visit visit) {
  const Descriptor b(form.b);
  for (int i = 0; i < 2 * form.columns; ++i)
    visit(i, form.transposed ? b.of_columns(i % 16, i / 16 * 8) : b.of_row(i / 2, i % 2));
}

auto read_into(Piece* pieces) {
  return [=](int i, u32 address) {
    memcpy(&pieces[i], shared_at("wgmma's read", address, 16, 16), 16);
    if (is_unfenced(address))
      fail("wgmma reads byte %u of shared memory, which was written with no fence_async_proxy since",
           address - SHARED_START);
  };
}

auto compare_with(const Piece* pieces, const Wgmma& op, char operand) {
  return [=, &op](int i, u32 address) {
    if (memcmp(&pieces[i], shared_at("wgmma's read", address, 16, 16), 16))
      fail_in(&op.issuer, "byte %u of shared memory changed while a wgmma in flight read it as operand %c",
              address - SHARED_START, operand);
  };
}

bool agree(const WgmmaForm& x, const WgmmaForm& y) {
  return x.format == y.format && x.columns == y.columns && x.transposed == y.transposed &&
         x.accumulate == y.accumulate && x.a_is_shared == y.a_is_shared && x.a == y.a && x.b == y.b;
}

void begin_wgmma(Warpgroup& group, u32* d, const WgmmaForm& form) {
  Wgmma* previous = nullptr;
  for (Wgmma& other : group.in_flight) {
    const u32* theirs = other.registers[current->index % 128];
    if (d >= theirs + other.form.columns / 2 || theirs >= d + form.columns / 2) continue;
    if (theirs != d || other.form.columns != form.columns) fail("wgmmas of different shapes share registers in flight");
    previous = &other;
  }
  Wgmma& op = group.in_flight.emplace_back(form);
  if (previous) previous->next_in_chain = &op;
  else op.sums.resize(64 * form.columns);
  op.continues_chain = previous;
  visit_b(form, read_into(op.b_pieces));
}

void take_accumulator(Wgmma& op, int thread) {
  u32* registers = op.registers[thread];
  u32* sums = &op.sums[thread / 32 * 16 * op.form.columns];
  if (op.form.accumulate)
    for (int r = 0; r < op.form.columns / 2; ++r) sums[index_of_d(thread % 32, r)] = registers[r];
  std::fill_n(registers, op.form.columns / 2, IN_FLIGHT);
}

void return_accumulator(const Wgmma& op, int thread) {
  u32* registers = op.registers[thread];
  const u32* sums = &op.sums[thread / 32 * 16 * op.form.columns];
  for (int r = 0; r < op.form.columns / 2; ++r) {
    if (registers[r] != IN_FLIGHT)
      fail_in(&op.issuer, "register %d of a wgmma's accumulator was written before the wait", r);
    registers[r] = sums[index_of_d(thread % 32, r)];
  }
}

void decode_b(Operand& b, const Wgmma& op) {
  const int columns = op.form.columns;
  if (!op.form.transposed) return b.decode(op.b_pieces[0].words, 8 * columns, op.form.format);
  static u16 units[MAX_COLUMNS][16];
  const u16* pieces = reinterpret_cast<const u16*>(op.b_pieces);
  for (int first = 0; first < columns; first += 8)
    for (int depth = 0; depth < 16; ++depth)
      for (int i = 0; i < 8; ++i) units[first + i][depth] = pieces[16 * first + 8 * depth + i];
  b.decode(reinterpret_cast<const u32*>(units), 8 * columns, op.form.format);
}

void land(Wgmma& op) {
  const WgmmaForm& form = op.form;
  static Operand a, b;
  visit_b(form, compare_with(op.b_pieces, op, 'b'));
  decode_b(b, op);
  if (!form.accumulate) std::fill(op.sums.begin(), op.sums.end(), 0);
  for (int warp = 0; warp < 4; ++warp) {
    if (form.a_is_shared) {
      visit_a(form, warp, compare_with(op.a_pieces[warp], op, 'a'));
      for (int row = 0; row < 16; ++row)
        for (int word = 0; word < 8; ++word)
          op.a_words[warp][16 * word + row] = op.a_pieces[warp][2 * row + word / 4].words[word % 4];
    }
    a.decode(op.a_words[warp], 128, form.format);
    multiply_add(&op.sums[warp * 16 * form.columns], a, b, form.columns,
                 form.format == E4M3 ? Adder{8, 13, 13, false} : Adder{8, 25, 23, false});
  }
  if (op.next_in_chain) op.next_in_chain->sums.swap(op.sums);
  else for (int thread = 0; thread < 128; ++thread) return_accumulator(op, thread);
}

void perform_commit(Warp& warp) {
  const int* counts = &issued[32 * warp.index];
  if (std::count(counts, counts + 32, counts[0]) != 32) fail("the warp diverges: its lanes issued different wgmmas");
  progress[warp.index].group_ends.push_back(counts[0]);
}

void perform_wait(Warp& warp) {
  WarpProgress& own = progress[warp.index];
  const int groups = int(own.group_ends.size()) - warp.of<int>(0);
  if (groups <= 0) return;
  own.awaited_end = own.group_ends[groups - 1];
  own.group_ends.erase(own.group_ends.begin(), own.group_ends.begin() + groups);
  if (own.awaited_end > warpgroups[warp.index / 4].landed) hold(warp, Hold::WGMMA);
}

constexpr Collective WGMMA_FENCE{"wgmma_fence", true, [](Warp& warp) { progress[warp.index].fenced = true; }};
constexpr Collective WGMMA_COMMIT{"wgmma_commit", true, perform_commit};
constexpr Collective WGMMA_WAIT{"wgmma_wait", true, perform_wait};

void require_wgmma() {
  require_target(launch.architecture == 90 && launch.has_own_instructions, "wgmma");
  if (current->index >= launch.threads / 128 * 128) fail("wgmma needs a whole warpgroup of 128 threads");
}

}  // namespace

void reset_wgmma() {
  for (Warpgroup& group : warpgroups) {
    group.in_flight.clear();
    group.landed = 0;
  }
  for (WarpProgress& own : progress) own = {};
  std::fill_n(issued, launch.threads, 0);
}

void wgmma_fence() {
  NOTE_SITE();
  require_wgmma();
  join_collective(WGMMA_FENCE, nullptr);
}

void wgmma_commit() {
  NOTE_SITE();
  require_wgmma();
  join_collective(WGMMA_COMMIT, nullptr);
}

void wgmma_wait(int pending) {
  NOTE_SITE();
  require_wgmma();
  join_collective(WGMMA_WAIT, &pending);
}

void wgmma(void* d, const u32* a_registers, const WgmmaForm& form) {
  NOTE_SITE();
  require_wgmma();
  if (!progress[current->warp()].fenced) fail("the first wgmma needs a wgmma_fence before it");
  Warpgroup& group = warpgroups[current->index / 128];
  const int thread = current->index % 128, warp = thread / 32;
  const size_t place = issued[current->index]++ - group.landed;
  if (place == group.in_flight.size()) begin_wgmma(group, static_cast<u32*>(d), form);
  Wgmma& op = group.in_flight[place];
  if (!agree(op.form, form))
    fail("the warpgroup diverges: thread %d gave this wgmma other descriptors or flags", op.issuer.index);

  if (!form.a_is_shared)
    for (int r = 0; r < 4; ++r) op.a_words[warp][index_of_a(thread % 32, r)] = a_registers[r];
  else if (!(op.warps_begun >> warp & 1)) visit_a(form, warp, read_into(op.a_pieces[warp]));
  op.warps_begun |= 1u << warp;
  op.registers[thread] = static_cast<u32*>(d);
  if (!op.continues_chain) take_accumulator(op, thread);
}

// A warpgroup's wgmmas land together, so one thread may release their operands for all, as on the card.
bool land_wgmmas_for(const Warp& warp) {
  if (warp.hold != Hold::WGMMA) return false;
  const int first = warp.index / 4 * 4, end = progress[warp.index].awaited_end;
  for (int i = first; i < first + 4; ++i)
    if (block.warps[i].hold != Hold::WGMMA || progress[i].awaited_end != end) return false;
  for (Warpgroup& group = warpgroups[first / 4]; group.landed < end; ++group.landed) {
    land(group.in_flight.front());
    group.in_flight.pop_front();
  }
  for (int i = first; i < first + 4; ++i) release(block.warps[i]);
  return true;
}

void check_wgmmas_landed() {
  for (const Warpgroup& group : warpgroups)
    if (!group.in_flight.empty()) fail_in(&group.in_flight.front().issuer, "the block exits with a wgmma in flight");
}

}  // namespace emulator
