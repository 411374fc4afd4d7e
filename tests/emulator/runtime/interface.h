// What a kernel may call in the runtime. It includes no header, so that kernels build quickly.
#pragma once

#pragma GCC visibility push(default)
namespace emulator {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

template <class To, class From> inline __attribute__((always_inline)) To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

struct Kernel {
  void (*run)(const void* parameters);
  int max_threads, ctas_per_sm, parameter_bytes, parameter_alignment;
};

// Not 0, so that an address that forgets the start is out of bounds.
constexpr u32 SHARED_START = 1024;

enum Format { F16, BF16, E4M3, I8 };
enum AccKind { F32_ACC, F16_ACC, INT_ACC, SCALED_F32_ACC };

int thread_index();
int block_index();
int block_count();

void sync_block();
void sync_warp();
void named_barrier(int name, int threads, bool waits);
u32 shuffle(u32 x, int lane);
bool any(bool x);
void setmaxnreg(int count);

float max(float a, float b);
float max_or_nan(float a, float b);
float exp2(float x);
float reciprocal(float x);
u32 permute_bytes(u32 low, u32 high, u32 selector);
u32 pack_f16(float first, float second);
u32 pack_bf16(float first, float second);
u32 pack_e4m3(float a, float b, float c, float d);
u32 pack_e2m1(const float* eight);
float unpack_f16(u32 pair, int half);

// Each checks one access, and returns where its bytes are.
const void* global_to_read(const void* address, u32 bytes, u32 alignment);
void* global_to_write(void* address, u32 bytes, u32 alignment);
const void* shared_to_read(u32 address, u32 bytes, u32 alignment);
void* shared_to_write(u32 address, u32 bytes, u32 alignment);

void cp_async(u32 to, const void* from, int bytes);
void cp_async_commit();
void cp_async_wait(int pending);
void ldmatrix(u32* to, u32 row, bool transposed);
void stmatrix_transposed(u32 row, const u32* from);
void acquire_when(const u32* counter, u32 value);
void release_add(u32* counter, u32 value);

void mbarrier_init(u32 address, int arrivals);
void mbarrier_arrive(u32 address, int expected_bytes);
void mbarrier_wait(u32 address, int parity);
void fence_async_proxy();
void tma_load(u32 to, const void* map, const int* corner, u32 barrier);
void bulk_load(u32 to, const void* from, int bytes, u32 barrier);
void bulk_store(float* to, u32 from, int bytes, bool add);
void bulk_wait(bool for_writes);

void mma(void* d, const u32* a, u32 b0, u32 b1, Format format, AccKind acc_kind);
void mma_fp4(float* d, const u32* a, u32 b0, u32 b1, u32 a_scales, u32 b_scales, int b_lane);

// What all threads of a warpgroup must agree on.
struct WgmmaForm {
  Format format;
  int columns;
  bool transposed, accumulate, a_is_shared;
  u64 a, b;
};
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);
void wgmma(void* d, const u32* a_registers, const WgmmaForm& form);

}  // namespace emulator
#pragma GCC visibility pop
