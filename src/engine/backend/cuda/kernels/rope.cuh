// Rotary positions. Coordinates i and i + pairs of each head are turned by position · frequencies[i].
#pragma once
#include "common.cuh"

// `sign` is -1 for the reverse turn, which is the backward pass.
template <class T> struct Rope {
    const T *x;
    const u32 *positions;
    const float *frequencies;
    T *out;
    u64 rows, heads, pairs;
    Real amplitude, sign;
};

// A thread finds the angles of a few pairs of one row, and turns those pairs in every head.
template <class T> DEVICE void rope(const Rope<T> &a) {
    for_each_pack(a.rows * a.pairs, a.pairs, [&](auto size, u64 i) {
        u64 row = i / a.pairs;
        u64 pair = i % a.pairs;
        auto cos = zeros(size);
        auto sin = zeros(size);
        EACH(j, decltype(size)::count) {
            float angle = a.positions[row] * a.frequencies[pair + j];
            cos.x[j] = cosf(angle) * a.amplitude.value;
            sin.x[j] = sinf(angle) * a.amplitude.value * a.sign.value;
        }
        auto turned_low = [](float low, float high, float cos, float sin) { return low * cos - high * sin; };
        auto turned_high = [](float low, float high, float cos, float sin) { return high * cos + low * sin; };
        UNROLL(4) for (u64 head = 0; head < a.heads; head++) {
            u64 at = (row * a.heads + head) * 2 * a.pairs + pair;
            auto low = load(size, a.x + at);
            auto high = load(size, a.x + at + a.pairs);
            store(a.out + at, map(turned_low, low, high, cos, sin));
            store(a.out + at + a.pairs, map(turned_high, low, high, cos, sin));
        }
    });
}
