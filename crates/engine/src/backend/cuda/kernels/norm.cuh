// RMS norm and LayerNorm. A warp takes a run of `size` numbers: a whole row, or one head of it.
#pragma once
#include "common.cuh"

// Normalises x. With `dy`, `out` gets the gradient of x instead. `bias` may be null.
template <class T> struct Norm {
    const T *x, *dy;
    const float *weight, *bias;
    T *out;
    u64 runs, size, is_centred;
    Real eps;
};

template <bool Backward, class T> DEVICE void norm(const Norm<T> &a) {
    u64 run = thread_number() / WARP;
    if (run >= a.runs) return;
    u64 start = run * a.size;

    in_packs(a.size, [&](auto size) {
        auto for_own_packs = [&](auto work) {
            UNROLL(4) for (u32 i = threadIdx.x % WARP * size.count; i < u32(a.size); i += WARP * size.count) work(i);
        };
        auto mean_of = [&](auto terms) {
            float sum = 0;
            for_own_packs([&](u32 i) { sum += sum_of(terms(i)); });
            return over_lanes<WARP>(sum, Sum{}) / a.size;
        };

        auto x = [&](u32 i) { return load(size, a.x + start + i); };
        float mean = a.is_centred ? mean_of(x) : 0;
        auto square = [&](u32 i) { return map([&](float x) { return (x - mean) * (x - mean); }, x(i)); };
        float factor = 1 / sqrtf(mean_of(square) + a.eps.value);
        auto unit = [&](u32 i) { return map([&](float x) { return (x - mean) * factor; }, x(i)); };

        if constexpr (Backward) {
            auto dunit = [&](u32 i) { return map(Product{}, load(size, a.dy + start + i), load(size, a.weight + i)); };
            float along = mean_of([&](u32 i) { return map(Product{}, dunit(i), unit(i)); });
            float shift = a.is_centred ? mean_of(dunit) : 0;
            auto dx = [&](float dunit, float unit) { return (dunit - shift - unit * along) * factor; };
            for_own_packs([&](u32 i) { store(a.out + start + i, map(dx, dunit(i), unit(i))); });
        } else {
            for_own_packs([&](u32 i) {
                auto y = map(Product{}, unit(i), load(size, a.weight + i));
                if (a.bias) y = map(Sum{}, y, load(size, a.bias + i));
                store(a.out + start + i, y);
            });
        }
    });
}
