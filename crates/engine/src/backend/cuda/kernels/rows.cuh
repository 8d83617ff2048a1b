// Kernels that pick rows, or add them up.
#pragma once
#include "common.cuh"

// Output row r is x[rows[r]], or zero if that is NONE.
template <class T> struct Gather {
    const T *x;
    const u32 *rows;
    T *out;
    u64 count, width;
};
template <class T> DEVICE void gather(const Gather<T> &a) {
    for_each_pack(a.count, a.width, [&](auto size, u64 i) {
        u32 row = a.rows[i / a.width];
        store(a.out + i, row == NONE ? zeros(size) : load(size, a.x + row * a.width + i % a.width));
    });
}

// The backward pass of a gather. Output row r is the sum of the rows sources[starts[r]..starts[r + 1]] of x, taken in
// that order. A row has `heads` runs of `head_dim` numbers, which in x lie `padded` apart.
template <class From, class To> struct SumRows {
    const From *x;
    const u32 *starts, *sources;
    To *out;
    u64 count, heads, head_dim, padded;
};
template <class From, class To> DEVICE void sum_rows(const SumRows<From, To> &a) {
    for_each_pack(a.count, a.head_dim, [&](auto size, u64 i) {
        u64 row = i / a.head_dim / a.heads;
        u64 head = i / a.head_dim % a.heads;
        const From *column = a.x + head * a.padded + i % a.head_dim;
        auto sum = zeros(size);
        UNROLL(4) for (u32 s = a.starts[row]; s < a.starts[row + 1]; s++)
            sum = map(Sum{}, sum, load(size, column + a.sources[s] * a.heads * a.padded));
        store(a.out + i, sum);
    });
}

// The given rows of x in f64, less the mean of the first `train` of them. A thread takes a column.
template <class T> struct Centre {
    const T *x;
    const u32 *rows;
    double *out;
    u64 row_count, train, width;
};
template <class T> DEVICE void centre(const Centre<T> &a) {
    u64 column = thread_number();
    if (column >= a.width) return;
    auto number = [&](u64 row) { return double(widen(a.x[a.rows[row] * a.width + column])); };
    double sum = 0;
    UNROLL(8) for (u64 row = 0; row < a.train; row++) sum += number(row);
    double mean = sum / a.train;
    UNROLL(8) for (u64 row = 0; row < a.row_count; row++) a.out[row * a.width + column] = number(row) - mean;
}
