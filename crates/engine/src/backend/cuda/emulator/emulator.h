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
// An instruction of a whole warp. Once all its lanes have come here, it is run once, on the operands of each.
using Instruction = void (*)(void *const *operands);
void as_a_warp(void *operands, Instruction instruction);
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

inline float __uint_as_float(unsigned bits) { return emulator::bit_cast<float>(bits); }

// A product that is rounded before anything is added to it.
inline float __fmul_rn(float x, float y) {
    volatile float product = x * y;
    return product;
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

struct alignas(4) __nv_bfloat162 {
    __nv_bfloat16 x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) { return {__float2bfloat16_rn(x), __float2bfloat16_rn(y)}; }

// ldmatrix.m8n8.x4: lanes 8j to 8j + 7 point at the rows of matrix j. Of that matrix, or of its transpose, lane 4r + c
// gets numbers 2c and 2c + 1 of row r.
template <bool Transposed> void ldmatrix(unsigned (&x)[4], const __nv_bfloat16 *row) {
    struct Lane {
        unsigned *x;
        const __nv_bfloat16 *row;
    } own{x, row};
    emulator::require(uintptr_t(row) % 16 == 0, "ldmatrix was given a row that is not aligned to 16 bytes");
    emulator::as_a_warp(&own, [](void *const *operands) {
        auto lane = [&](int i) { return static_cast<const Lane *>(operands[i]); };
        for (int j = 0; j < 4; j++) {
            auto at = [&](int r, int c) { return unsigned(lane(8 * j + (Transposed ? c : r))->row[Transposed ? r : c].bits); };
            for (int i = 0; i < 32; i++) lane(i)->x[j] = at(i / 4, i % 4 * 2) | at(i / 4, i % 4 * 2 + 1) << 16;
        }
    });
}

// mma.m16n8k16: c[16, 8] += a[16, 16] · b[16, 8]. The manual places a lane's numbers by its group of four, and its
// place in that group.
inline void mma(float *c, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Lane {
        float *c;
        unsigned a[4], b[2];
    } own{c, {a[0], a[1], a[2], a[3]}, {b0, b1}};
    emulator::as_a_warp(&own, [](void *const *operands) {
        auto number = [](const unsigned *words, int i) { return __bfloat162float({uint16_t(words[i / 2] >> i % 2 * 16)}); };
        float left[16][16], right[16][8], product[16][8] = {};
        for (int lane = 0; lane < 32; lane++) {
            const Lane &held = *static_cast<const Lane *>(operands[lane]);
            int group = lane / 4, place = lane % 4;
            for (int i = 0; i < 8; i++) left[group + (i & 2 ? 8 : 0)][2 * place + (i & 1) + (i < 4 ? 0 : 8)] = number(held.a, i);
            for (int i = 0; i < 4; i++) right[2 * place + (i & 1) + (i < 2 ? 0 : 8)][group] = number(held.b, i);
        }
        for (int k = 0; k < 16; k++)
            for (int row = 0; row < 16; row++)
                for (int column = 0; column < 8; column++) product[row][column] += left[row][k] * right[k][column];
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < 4; i++)
                static_cast<Lane *>(operands[lane])->c[i] += product[lane / 4 + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
    });
}

// cp.async. Until the copy is finished, its target holds NaN.
void start_copy(void *to, const void *from);
void finish_copies();
