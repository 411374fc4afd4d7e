// Global memory by pointer, and shared memory by 32-bit address.
#pragma once

namespace ptx {

template <class T> WRAPPER T load(const T* from) {
  T value;
  __builtin_memcpy(&value, emulator::global_to_read(from, sizeof(T), alignof(T)), sizeof(T));
  return value;
}
template <class T> WRAPPER void store(T* to, T value) {
  __builtin_memcpy(emulator::global_to_write(to, sizeof(T), alignof(T)), &value, sizeof(T));
}
WRAPPER Bytes16 load_global(const void* from) { return load(static_cast<const Bytes16*>(from)); }
WRAPPER void prefetch(const void* from) { load(static_cast<const u8*>(from)); }
// The emulator switches threads only at collectives and waits, so these are atomic.
WRAPPER u32 atomic_exchange(u32* at, u32 value) {
  const u32 before = load(at);
  store(at, value);
  return before;
}
template <class T> WRAPPER T atomic_add(T* at, u64 value) {
  const T before = load(at);
  store<T>(at, before + value);
  return before;
}
WRAPPER u32 atomic_max(u32* at, u32 value) {
  const u32 before = load(at);
  store(at, max_of(before, value));
  return before;
}
WRAPPER u32 acquire(const u32* counter) { return load(counter); }
WRAPPER void acquire_when(const u32* counter, u32 value) { emulator::acquire_when(counter, value); }
WRAPPER void release_add(u32* counter, u32 value) { emulator::release_add(counter, value); }

WRAPPER u32 shared_start() { return emulator::SHARED_START; }
template <class T> WRAPPER T load_shared(u32 from) {
  T value;
  __builtin_memcpy(&value, emulator::shared_to_read(from, sizeof(T), alignof(T)), sizeof(T));
  return value;
}
template <class T> WRAPPER void store_shared(u32 to, T value) {
  __builtin_memcpy(emulator::shared_to_write(to, sizeof(T), alignof(T)), &value, sizeof(T));
}
WRAPPER void atomic_add_shared(u32 at, u32 value) { store_shared(at, load_shared<u32>(at) + value); }

template <bool TRANSPOSED> WRAPPER void ldmatrix(u32 (&to)[4], u32 row) { emulator::ldmatrix(to, row, TRANSPOSED); }
WRAPPER void stmatrix_transposed(u32 row, const u32 (&from)[4]) { emulator::stmatrix_transposed(row, from); }

}  // namespace ptx
