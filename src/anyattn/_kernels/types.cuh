// Basic types and compile-time helpers. No standard header is used, so NVRTC and a host compiler read this alike.
#pragma once

#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e2m1 { u8 pair; };

// N values that move in one load or store.
template <class T, int N> struct alignas(sizeof(T) * N) AlignedArray {
  T at[N];
};

using Bytes16 = AlignedArray<u32, 4>;

// A TMA descriptor: the driver's CUtensorMap.
struct alignas(64) TensorMap { u64 opaque[16]; };

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

template <class T> constexpr int BITS = SAME<T, e2m1> ? 4 : 8 * sizeof(T);

// std::conditional_t.
template <bool FIRST, class A, class B> struct Selection { using Type = A; };
template <class A, class B> struct Selection<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Select = typename Selection<FIRST, A, B>::Type;

template <int N> struct Constant { static constexpr int VALUE = N; };

// Calls step(Constant<i>) for i = FIRST, FIRST + STRIDE, ... below END, so that i can be a template argument.
template <int FIRST, int END, int STRIDE, class Step> INLINE void static_for(Step step) {
  if constexpr (FIRST < END) {
    step(Constant<FIRST>{});
    static_for<FIRST + STRIDE, END, STRIDE>(step);
  }
}

// Plain `min` and `max` would resolve to CUDA's built-in overloads, which are not constexpr.
template <class T> INLINE constexpr T min_of(T a, T b) { return a < b ? a : b; }
template <class T> INLINE constexpr T max_of(T a, T b) { return a < b ? b : a; }
template <class T> INLINE constexpr T clamp(T x, T low, T high) { return min_of(max_of(x, low), high); }
template <class T> INLINE constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f, FLOAT_MAX = 3.4028234663852886e38f;
constexpr float F16_MAX = 65504.f;
