// One warp makes an access at a chosen offset, or does something else that must not take the tests down.
#include <arguments.cuh>

enum Operation {
  LOAD, STORE, LOAD_STRUCT, LOAD_SHARED, STORE_SHARED, STORE_SHARED_STRUCT, COPY_FROM, COPY_TO, LDMATRIX, BOX_TO,
  BOX_FROM, READ_UNWRITTEN, INDEX_REGISTERS, DIVIDE, DEREFERENCE, SPIN
};

using Sixteen = AlignedArray<u32, 4>;
struct Three { u32 words[3]; };
struct Twelve { Sixteen parts[3]; };

// The box has 128 bytes, and its barrier lies in the middle of shared memory.
INLINE void load_box(const MemoryGuards& params, u32 to, int row) {
  if (ptx::thread_index()) return;
  const u32 barrier = ptx::shared_start() + 512;
  ptx::mbarrier_init(barrier, 1);
  ptx::mbarrier_expect_tx(barrier, 128);
  ptx::tma_load(to, params.map, 0, row, 0, 0, 0, barrier);
  ptx::mbarrier_wait(barrier, 0);
}

extern "C" KERNEL(memory_guards, 32, 1, MemoryGuards) {
  const u8* from = params.in + params.offset;
  const u32 start = ptx::shared_start(), place = start + params.offset;
  u32 registers[4] = {};
  switch (params.operation) {
    case LOAD: return void(ptx::load(reinterpret_cast<const Sixteen*>(from)));
    case STORE: return ptx::store(reinterpret_cast<u16*>(reinterpret_cast<u8*>(params.out) + params.offset), u16(1));
    case LOAD_STRUCT: return void(ptx::load(reinterpret_cast<const Three*>(from)));
    case LOAD_SHARED: return void(ptx::load_shared<u64>(place));
    case STORE_SHARED: return ptx::store_shared(place, 1.f);
    case STORE_SHARED_STRUCT: return ptx::store_shared(place, Twelve{});
    case COPY_FROM: return ptx::cp_async(start, from, 16);
    case COPY_TO: return ptx::cp_async(place, params.in, 16);
    case LDMATRIX: return ptx::ldmatrix<false>(registers, place);
    case BOX_TO: return load_box(params, place, 0);
    case BOX_FROM: return load_box(params, start, params.offset);
    case READ_UNWRITTEN:
      for (int i = ptx::thread_index(); i < 256; i += 32) {
        ptx::store(params.out + 256 * ptx::block_index() + i, ptx::load_shared<u32>(start + 4 * i));
        ptx::store_shared(start + 4 * i, 0);  // which the next block must not see
      }
      return;
    case INDEX_REGISTERS: return ptx::store(params.out, registers[params.offset]);
    case DIVIDE: return ptx::store(params.out, u32(100 / params.offset));
    case DEREFERENCE: return ptx::store(params.out, u32(*from));
    case SPIN:
      while (params.offset) ptx::sync_warp();
  }
}
