// wgmma: a warpgroup's asynchronous MMA, with M = 64, N columns and 32 bytes of K.
#pragma once

namespace ptx {

// Before the first wgmma that uses registers which ordinary instructions have touched.
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits until at most PENDING committed groups are in flight.
template <int PENDING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of this register across a fence or a wait.
INLINE void fence_operand(float& x) { asm volatile("" : "+f"(x)::"memory"); }
INLINE void fence_operand(int& x) { asm volatile("" : "+r"(x)::"memory"); }
INLINE void fence_operand(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

// Inline assembly wants each accumulator register spelled out, as a placeholder and as an operand.
#define OPERANDS_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define OPERANDS_40 OPERANDS_32 ",%16,%17,%18,%19"
#define OPERANDS_64 OPERANDS_40 ",%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define OPERANDS_72 OPERANDS_64 ",%32,%33,%34,%35"
#define OPERANDS_96 OPERANDS_72 ",%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define OPERANDS_128 OPERANDS_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define OPERANDS_136 OPERANDS_128 ",%64,%65,%66,%67"
#define FOUR(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define SIXTEEN(kind, i) FOUR(kind, i), FOUR(kind, i + 4), FOUR(kind, i + 8), FOUR(kind, i + 12)
#define ACC_32(kind) SIXTEEN(kind, 0)
#define ACC_40(kind) ACC_32(kind), FOUR(kind, 16)
#define ACC_64(kind) ACC_32(kind), SIXTEEN(kind, 16)
#define ACC_72(kind) ACC_64(kind), FOUR(kind, 32)
#define ACC_96(kind) ACC_64(kind), SIXTEEN(kind, 32)
#define ACC_128(kind) ACC_96(kind), SIXTEEN(kind, 48)
#define ACC_136(kind) ACC_128(kind), FOUR(kind, 64)

#define ISSUE(n, types, kind, add, operands, ...)                                                                   \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #add ", 0;\n"                                                      \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" OPERANDS_##n "}, " operands ";}"                     \
               : ACC_##n(kind) : "r"(int(accumulate)), "l"(b), "n"(int(TRANSPOSED)), __VA_ARGS__)
#define BY_TYPE(n, add, operands, transposes, ...)                                                                  \
  if constexpr (SAME<T, f16>) ISSUE(n, "k16.f32.f16.f16", "+f", add, operands ", p, 1, 1" transposes, __VA_ARGS__); \
  if constexpr (SAME<T, bf16>) ISSUE(n, "k16.f32.bf16.bf16", "+f", add, operands ", p, 1, 1" transposes, __VA_ARGS__); \
  if constexpr (SAME<T, e4m3>) ISSUE(n, "k32.f32.e4m3.e4m3", "+f", add, operands ", p, 1, 1", __VA_ARGS__);         \
  if constexpr (SAME<T, i8>) ISSUE(n, "k32.s32.s8.s8", "+r", add, operands ", p", __VA_ARGS__);
// The numbers are the placeholders that follow the accumulator's.
#define SHAPE(n, add, b, transposed, a0, a1, a2, a3)                                                                \
  if constexpr (N == n && SAME<A, u64>) { BY_TYPE(n, add, "%" #a0 ", %" #b, ", 0, %" #transposed, "l"(a)) }         \
  if constexpr (N == n && !SAME<A, u64>) {                                                                          \
    BY_TYPE(n, add, "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b, ", %" #transposed,                            \
            "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))                                                             \
  }

// d = a b, or d += a b, in N / 2 registers: int for T = i8, and float for f16, bf16 and e4m3.
// `a` is a shared-memory descriptor or four registers, and `b` a descriptor. A TRANSPOSED b has its columns adjacent.
template <class T, int N, bool TRANSPOSED, class Acc, class A>
INLINE void wgmma(Acc* d, const A& a, u64 b, bool accumulate) {
  static_assert(N == 32 || N == 40 || N == 64 || N == 72 || N == 96 || N == 128 || N == 136,
                "no wrapper for this width");
  static_assert(!SAME<T, i8> || N % 16 == 0, "integers have no such width");
  static_assert(!TRANSPOSED || sizeof(T) == 2, "only 16-bit operands can be transposed");
  SHAPE(32, 16, 17, 18, 19, 20, 21, 22)
  SHAPE(40, 20, 21, 22, 23, 24, 25, 26)
  SHAPE(64, 32, 33, 34, 35, 36, 37, 38)
  SHAPE(72, 36, 37, 38, 39, 40, 41, 42)
  SHAPE(96, 48, 49, 50, 51, 52, 53, 54)
  SHAPE(128, 64, 65, 66, 67, 68, 69, 70)
  SHAPE(136, 68, 69, 70, 71, 72, 73, 74)
}

#undef FOUR
#undef SIXTEEN
#undef ISSUE
#undef BY_TYPE
#undef SHAPE

}  // namespace ptx
