// Rotary positions. Coordinates i and i + pairs of each head are rotated by position · frequencies[i].
// Any coordinates after those are copied.
#pragma once
#include "common.cuh"

// `sign` is -1 for the reverse rotation, which is the backward pass.
template <class T> struct Rope {
    const T *x;
    const u32 *positions;
    const float *frequencies;
    T *out;
    u64 rows, heads, head_dim, pairs;
    Real amplitude, sign;
};

// A thread finds the angles of a few pairs of one row, and rotates those pairs in every head.
template <class T> DEVICE void rope(const Rope<T> &a) {
    // A pack's size is a power of two, so it divides the bitwise OR of two widths only if it divides both.
    u64 both_widths = a.pairs | a.head_dim;
    for_each_pack(a.rows * a.pairs, both_widths, [&](auto size, u64 i) {
        u64 row = i / a.pairs;
        u64 pair = i % a.pairs;
        auto cos = zeros(size);
        auto sin = zeros(size);
        EACH(j, decltype(size)::count) {
            float angle = a.positions[row] * a.frequencies[pair + j];
            cos.x[j] = cosf(angle) * a.amplitude.value;
            sin.x[j] = sinf(angle) * a.amplitude.value * a.sign.value;
        }
        auto rotated_low = [](float low, float high, float cos, float sin) { return low * cos - high * sin; };
        auto rotated_high = [](float low, float high, float cos, float sin) { return high * cos + low * sin; };
        UNROLL(4) for (u64 head = 0; head < a.heads; head++) {
            u64 at = (row * a.heads + head) * a.head_dim + pair;
            auto low = load(size, a.x + at);
            auto high = load(size, a.x + at + a.pairs);
            store(a.out + at, map(rotated_low, low, high, cos, sin));
            store(a.out + at + a.pairs, map(rotated_high, low, high, cos, sin));
        }
    });
    u64 rest = a.head_dim - 2 * a.pairs;
    for_each_pack(a.rows * a.heads * rest, both_widths, [&](auto size, u64 i) {
        u64 at = i / rest * a.head_dim + 2 * a.pairs + i % rest;
        store(a.out + at, load(size, a.x + at));
    });
}
