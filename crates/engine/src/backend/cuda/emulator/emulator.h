// The parts of CUDA that the kernels use, implemented for a CPU. emulator.cpp runs their threads.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace emulator {

struct Index {
    unsigned x;
};

// The running thread's indices in the grid, and its block's shared memory.
struct Place {
    Index thread, block, threads, blocks;
    char *shared;
};
inline thread_local Place place;

// Registers a kernel under its name.
struct Kernel {
    Kernel(const char *name, unsigned threads, size_t argument_bytes, void (*body)(const void *));
};

// Waits for the whole block, as __syncthreads does. `barrier` numbers the barriers in the source from 0.
void wait_for_block(int barrier);
// A warp shuffle: offers `bits`, and returns the bits of the lane whose index is this one's XOR `distance`.
uint32_t exchange(uint32_t bits, int distance);
// Makes the launch fail, unless the condition holds.
void require(bool holds, const char *fault);

template <class To, class From> To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

}  // namespace emulator

#define DEVICE inline
#define UNROLL(times)
#define SHARED_MEMORY(name) char *name = emulator::place.shared
#define KERNEL(name, threads, body, ...)                                                       \
    static emulator::Kernel name(#name, threads, sizeof(__VA_ARGS__), [](const void *arguments) { \
        body(*static_cast<const __VA_ARGS__ *>(arguments));                                    \
    });
#define threadIdx emulator::place.thread
#define blockIdx emulator::place.block
#define blockDim emulator::place.threads
#define gridDim emulator::place.blocks
#define __syncthreads() emulator::wait_for_block(__COUNTER__)

template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
    return emulator::bit_cast<T>(emulator::exchange(emulator::bit_cast<uint32_t>(value), distance));
}

struct __nv_bfloat16 {
    uint16_t bits;
};

inline float __bfloat162float(__nv_bfloat16 x) { return emulator::bit_cast<float>(uint32_t(x.bits) << 16); }

// Rounds to the nearest bf16, with ties to even.
inline __nv_bfloat16 __float2bfloat16_rn(float x) {
    uint32_t bits = emulator::bit_cast<uint32_t>(x);
    return {uint16_t(std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// Tensor cores, for squares of 16. A lane holds half a row of the result, and the parts of the operands that it needs.
namespace nvcuda::wmma {

struct accumulator;
struct matrix_a;
struct matrix_b;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class T, class Order = row_major> struct fragment {
    static_assert(M == 16 && N == 16 && K == 16);
    static constexpr int rows = std::is_same_v<Use, matrix_b> ? 16 : 1;
    static constexpr int columns = std::is_same_v<Use, matrix_a> ? 16 : 8;
    float x[rows][columns];

    // Calls `visit` with each of this lane's numbers, and the same number of a square in memory.
    template <class Number, class Visit> void for_each(Number *square, int stride, Visit visit) {
        emulator::require(uintptr_t(square) % 32 == 0, "a tensor-core operand is not aligned to 32 bytes");
        emulator::require(stride * sizeof(T) % 16 == 0, "a tensor-core stride is not a multiple of 16 bytes");
        int lane = threadIdx.x % 32;
        int first_row = rows == 1 ? lane / 2 : 0;
        int first_column = columns == 8 ? lane % 2 * 8 : 0;
        int down = std::is_same_v<Order, row_major> ? stride : 1;
        int across = std::is_same_v<Order, row_major> ? 1 : stride;
        for (int row = 0; row < rows; row++)
            for (int column = 0; column < columns; column++)
                visit(x[row][column], square[(first_row + row) * down + (first_column + column) * across]);
    }
};

template <class Sum> void fill_fragment(Sum &sum, float value) {
    for (float &own : sum.x[0]) own = value;
}

template <class Operand> void load_matrix_sync(Operand &operand, const __nv_bfloat16 *square, int stride) {
    operand.for_each(square, stride, [](float &own, __nv_bfloat16 stored) { own = __bfloat162float(stored); });
}

template <class Sum> void load_matrix_sync(Sum &sum, const float *square, int stride, layout_t) {
    sum.for_each(square, stride, [](float &own, float stored) { own = stored; });
}

template <class Sum> void store_matrix_sync(float *square, Sum sum, int stride, layout_t) {
    sum.for_each(square, stride, [](float own, float &stored) { stored = own; });
}

template <class Sum, class Left, class Right> void mma_sync(Sum &out, const Left &left, const Right &right, Sum sum) {
    for (int i = 0; i < 16; i++)
        for (int column = 0; column < 8; column++) sum.x[0][column] += left.x[0][i] * right.x[i][column];
    out = sum;
}

}  // namespace nvcuda::wmma
