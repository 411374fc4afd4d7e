// Global memory by pointer, and shared memory by 32-bit address. Every access is aligned to its size.
#pragma once

extern __shared__ __align__(1024) u8 shared_memory[];

namespace ptx {

template <class T> INLINE T load(const T* from) { return *from; }
template <class T> INLINE void store(T* to, T value) { *to = value; }
// Past L1, as cp.async reads. For a pointer that came from shared memory, `load` would be a slower generic load.
INLINE Bytes16 load_global(const void* from) {
  Bytes16 x;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3]) : "l"(from) : "memory");
  return x;
}
// Asks for the cache line of an address that could be loaded.
INLINE void prefetch(const void* from) { asm volatile("prefetch.global.L1 [%0];" ::"l"(from)); }
// Each returns what was there before.
INLINE u32 atomic_exchange(u32* at, u32 value) { return atomicExch(at, value); }
template <class T> INLINE T atomic_add(T* at, u64 value) { return atomicAdd(at, T(value)); }
INLINE u32 atomic_max(u32* at, u32 value) { return atomicMax(at, value); }

// Reads a counter. What a thread wrote before a `release_add` that this counts is then visible.
INLINE u32 acquire(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}
// Spins until it has this value.
INLINE void acquire_when(const u32* counter, u32 value) {
  for (u32 polls = 0; acquire(counter) != value; ++polls) {
#ifdef BOUNDED_WAITS  // as in `mbarrier_wait`
    if (polls > 1 << 23) __trap();
#endif
  }
}
INLINE void release_add(u32* counter, u32 value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

// The CTA's shared memory starts here, at a multiple of 1024.
INLINE u32 shared_start() { return u32(__cvta_generic_to_shared(shared_memory)); }
template <class T> INLINE T load_shared(u32 from) { return *static_cast<T*>(__cvta_shared_to_generic(from)); }
template <class T> INLINE void store_shared(u32 to, T value) { *static_cast<T*>(__cvta_shared_to_generic(to)) = value; }
INLINE void atomic_add_shared(u32 at, u32 value) { atomicAdd(static_cast<u32*>(__cvta_shared_to_generic(at)), value); }

// Four 8 by 8 matrices of 16-bit units. Lane 8i + j gives the address of row j of matrix i.
template <bool TRANSPOSED> INLINE void ldmatrix(u32 (&to)[4], u32 row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

// The inverse of `ldmatrix<true>`. Needs compute capability 9.0.
INLINE void stmatrix_transposed(u32 row, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}

}  // namespace ptx
