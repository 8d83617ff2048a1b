// Kernels in which each output number comes from the inputs' numbers at the same place.
#pragma once
#include "common.cuh"

template <class From, class To> struct Convert {
    const From *x;
    To *out;
    u64 count;
};
template <class From, class To> DEVICE void convert(const Convert<From, To> &a) {
    for_each_pack(a.count, a.count, [&](auto size, u64 i) { store(a.out + i, load(size, a.x + i)); });
}

// Splits an f32 into two bf16 numbers, x = high + low, which keep 16 of its 24 bits.
struct Split {
    const float *x;
    bf16 *high, *low;
    u64 count;
};
DEVICE void split(const Split &a) {
    for_each_pack(a.count, a.count, [&](auto size, u64 i) {
        auto x = load(size, a.x + i);
        store(a.high + i, x);
        store(a.low + i, map([](float x) { return x - widen(round_to<bf16>(x)); }, x));
    });
}

template <class T> struct Add {
    const T *x, *y;
    T *out;
    u64 count;
};
template <class T> DEVICE void add(const Add<T> &a) {
    for_each_pack(a.count, a.count, [&](auto size, u64 i) {
        store(a.out + i, map(Sum{}, load(size, a.x + i), load(size, a.y + i)));
    });
}

template <class T> struct AddBias {
    const T *x;
    const float *bias;
    T *out;
    u64 count, width;
};
template <class T> DEVICE void add_bias(const AddBias<T> &a) {
    for_each_pack(a.count, a.width, [&](auto size, u64 i) {
        store(a.out + i, map(Sum{}, load(size, a.x + i), load(size, a.bias + i % a.width)));
    });
}

template <class T> struct DropOut {
    const T *x;
    T *out;
    u64 count, width;
    Mask mask;
};
template <class T> DEVICE void drop_out(const DropOut<T> &a) {
    for_each_pack(a.count, a.width, [&](auto size, u64 i) {
        auto x = load(size, a.x + i);
        EACH(j, size.count) x.x[j] *= a.mask.factor(a.mask.keys[i / a.width], i % a.width + j);
        store(a.out + i, x);
    });
}

// Clamps x to ±limit. With `dy`, `out` gets the gradient of x instead.
template <class T> struct Clip {
    const T *x, *dy;
    T *out;
    u64 count;
    Real limit;
};
template <class T> DEVICE void clip(const Clip<T> &a) {
    float limit = a.limit.value;
    auto clipped = [&](float x) { return fabsf(x) > limit ? copysignf(limit, x) : x; };
    auto gradient = [&](float x, float dy) { return fabsf(x) > limit ? 0.f : dy; };
    for_each_pack(a.count, a.count, [&](auto size, u64 i) {
        auto x = load(size, a.x + i);
        store(a.out + i, a.dy ? map(gradient, x, load(size, a.dy + i)) : map(clipped, x));
    });
}

// An activation function, x · gate(x). The gate is the normal distribution function in the exact GELU, and
// sigmoid(linear · x + cubic · x³) in SiLU and the tanh GELU.
struct Activation {
    u64 is_exact;
    Real linear, cubic;

    DEVICE float gate(float x) const {
        if (is_exact) return 0.5f + 0.5f * erff(0.70710678f * x);
        return 1 / (1 + expf(-x * (linear.value + cubic.value * x * x)));
    }
    DEVICE float operator()(float x) const { return x * gate(x); }
    DEVICE float slope(float x) const {
        float open = gate(x);
        if (is_exact) return open + x * 0.39894228f * expf(-0.5f * x * x);
        return open + x * open * (1 - open) * (linear.value + 3 * cubic.value * x * x);
    }
};

// Computes activation(x) · up. `up` is null in an MLP that is not gated.
template <class T> struct Activate {
    const T *x, *up;
    T *out;
    u64 count;
    Activation activation;
};
template <class T> DEVICE void activate(const Activate<T> &a) {
    for_each_pack(a.count, a.count, [&](auto size, u64 i) {
        auto y = map(a.activation, load(size, a.x + i));
        if (a.up) y = map(Product{}, y, load(size, a.up + i));
        store(a.out + i, y);
    });
}

template <class T> struct ActivateBack {
    const T *x, *up, *dy;
    T *dx, *dup;
    u64 count;
    Activation activation;
};
template <class T> DEVICE void activate_back(const ActivateBack<T> &a) {
    for_each_pack(a.count, a.count, [&](auto size, u64 i) {
        auto x = load(size, a.x + i);
        auto dy = load(size, a.dy + i);
        auto dx = map([&](float x, float dy) { return a.activation.slope(x) * dy; }, x, dy);
        if (a.up) {
            dx = map(Product{}, dx, load(size, a.up + i));
            store(a.dup + i, map(Product{}, map(a.activation, x), dy));
        }
        store(a.dx + i, dx);
    });
}
