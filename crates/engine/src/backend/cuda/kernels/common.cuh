// What all the kernels share: the number types, loads and stores, and sums over a warp.
//
// A kernel computes in f32, whatever it reads and writes. Its arguments are one struct whose fields are eight bytes
// each, in the order in which the Rust side lists them.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <type_traits>
#define DEVICE __device__ __forceinline__
#define UNROLL(times) _Pragma(STRING(unroll times))
#define SHARED_MEMORY(name) extern __shared__ __align__(128) char name[]
#define KERNEL(name, threads, body, ...) \
    extern "C" __global__ void __launch_bounds__(threads, 1) name(const __VA_ARGS__ arguments) { body(arguments); }
#else
#include "../emulator/emulator.h"
#endif

#define STRING(text) #text
#define EACH(i, count) UNROLL() for (int i = 0; i < count; i++)

// Tensor cores take bf16 from compute capability 8.0.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define HAS_BF16 1
#else
#define HAS_BF16 0
#endif

using u32 = unsigned;
using u64 = unsigned long long;
using bf16 = __nv_bfloat16;

constexpr int WARP = 32;
// Marks the absence of a row.
constexpr u32 NONE = ~0u;
// Starts a running maximum. With minus infinity in its place, an empty run would give NaN.
constexpr float LOWEST = -3e38f;

// An f32 argument.
struct Real {
    float value, unused;
};

// A dropout mask, as crates/engine/src/dropout.rs defines it.
struct Mask {
    // A hash key for each row, or null if nothing is dropped.
    const u32 *keys;
    u64 threshold;
    Real scale;

    DEVICE static u32 derive(u32 key, u32 index) {
        u32 x = key + (index + 1) * 0x9e3779b9u;
        x = (x ^ x >> 16) * 0x85ebca6bu;
        x = (x ^ x >> 13) * 0xc2b2ae35u;
        return x ^ x >> 16;
    }
    DEVICE float factor(u32 key, u32 index) const { return derive(key, index) < u32(threshold) ? 0.f : scale.value; }
};

DEVICE float widen(float x) { return x; }
DEVICE float widen(bf16 x) { return __bfloat162float(x); }

template <class T> DEVICE T round_to(float x) { return x; }
template <> DEVICE bf16 round_to<bf16>(float x) { return __float2bfloat16_rn(x); }

// N numbers that move in one load or store.
template <class T, int N> struct alignas(N * sizeof(T)) Pack {
    T x[N];
};

// How many numbers a pack has, as an argument.
template <int N> struct PackSize {
    static constexpr int count = N;
};

// Calls `work` with the largest pack that divides a row of this width.
template <class Work> DEVICE void in_packs(u64 width, Work work) {
    if (width % 4 == 0) work(PackSize<4>{});
    else work(PackSize<1>{});
}

// Applies `function` to the first numbers of some packs, then to their second, and so on.
template <class Function, int N, class... Others>
DEVICE Pack<float, N> map(Function function, Pack<float, N> first, Others... others) {
    Pack<float, N> out;
    EACH(j, N) out.x[j] = function(first.x[j], others.x[j]...);
    return out;
}

template <int N> DEVICE Pack<float, N> zeros(PackSize<N>) { return {}; }

template <int N> DEVICE float sum_of(Pack<float, N> pack) {
    float sum = 0;
    EACH(j, N) sum += pack.x[j];
    return sum;
}

template <int N, class T> DEVICE Pack<float, N> load(PackSize<N>, const T *at) {
    Pack<T, N> stored = *reinterpret_cast<const Pack<T, N> *>(at);
    Pack<float, N> pack;
    EACH(j, N) pack.x[j] = widen(stored.x[j]);
    return pack;
}

template <int N, class T> DEVICE void store(T *at, Pack<float, N> pack) {
    Pack<T, N> stored;
    EACH(j, N) stored.x[j] = round_to<T>(pack.x[j]);
    *reinterpret_cast<Pack<T, N> *>(at) = stored;
}

DEVICE u64 thread_number() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Shares `count` numbers out among the grid. `work` gets a pack's size and its first index; no pack crosses a row.
template <class Work> DEVICE void for_each_pack(u64 count, u64 width, Work work) {
    in_packs(width, [&](auto size) {
        u64 step = u64(gridDim.x) * blockDim.x * size.count;
        UNROLL(1) for (u64 i = thread_number() * size.count; i < count; i += step) work(size, i);
    });
}

struct Sum {
    DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Product {
    DEVICE float operator()(float a, float b) const { return a * b; }
};
struct Highest {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct First {
    DEVICE u32 operator()(u32 a, u32 b) const { return a < b ? a : b; }
};

// Combines the values of each run of `Lanes` threads of a warp, and gives the result to all of them.
template <int Lanes, class T, class Combine> DEVICE T over_lanes(T value, Combine combine) {
    for (int distance = Lanes / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}
