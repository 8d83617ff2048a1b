// Products of 16 × 16 squares on tensor cores. A warp holds a square in its registers, eight numbers to a lane.
#pragma once
#include "common.cuh"

constexpr int SQUARE = 16;

// How an operand of a product is stored.
enum Order { PLAIN, TRANSPOSED };

// A matrix in shared memory, or for a product's result in any memory.
template <class T> struct Tile {
    T *numbers;
    int stride;

    DEVICE T &operator()(int row, int column) const { return numbers[row * stride + column]; }
};

#if HAS_BF16
// Each of these is one PTX instruction. emulator.h has them too, written from the PTX manual's description.
#ifdef __CUDACC__
template <bool Transposed> DEVICE void ldmatrix(u32 (&x)[4], const bf16 *row) {
    u32 address = __cvta_generic_to_shared(row);
    if constexpr (Transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address) : "memory");
}

DEVICE void mma(float *c, const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Starts a copy of 16 bytes into shared memory. They are there once this thread has called `finish_copies`.
DEVICE void start_copy(void *to, const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :: "r"(u32(__cvta_generic_to_shared(to))), "l"(__cvta_generic_to_global(from)) : "memory");
}

DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif

// A square of bf16. Each word has two of a lane's numbers, the first in its low half.
struct Square {
    u32 x[4];
};

// A square of f32. Its numbers lie in the lanes as those of a Square do.
struct Sums {
    float x[8];

    // A lane has numbers in two rows. `half` says which of them has the i-th.
    DEVICE static constexpr int half(int i) { return i / 2 % 2; }
    DEVICE static int row(int i) { return threadIdx.x % WARP / 4 + half(i) * 8; }
    DEVICE static int column(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 4 * 8; }
};

// The square whose first number is at (row, column) of the matrix that a tile stores in this order.
template <Order Stored> DEVICE Square load_square(Tile<bf16> tile, int row, int column) {
    // A square is four quarters of 8 × 8, and each lane points at one stored row of one quarter.
    int lane = threadIdx.x % WARP;
    row += lane / 8 % 2 * 8;
    column += lane / 16 * 8;
    Square square;
    ldmatrix<Stored == TRANSPOSED>(square.x, Stored == PLAIN ? &tile(row + lane % 8, column) : &tile(column + lane % 8, row));
    return square;
}

// sums += a · bᵀ
DEVICE void add_product(Sums &sums, const Square &a, const Square &b) {
    mma(sums.x, a.x, b.x[0], b.x[2]);
    mma(sums.x + 4, a.x, b.x[1], b.x[3]);
}

// Takes the nearest bf16 off each of two numbers, and returns both in one word.
DEVICE u32 take_bf16(float &first, float &second) {
    __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    first -= widen(pair.x);
    second -= widen(pair.y);
    return *reinterpret_cast<u32 *>(&pair);
}

// An f32 is exactly the sum of three bf16 numbers, each with the next eight of its 24 bits.
template <class T> constexpr int PARTS = std::is_same_v<T, float> ? 3 : 1;

// A square of T, as a sum of squares of bf16.
template <class T> struct Parts {
    Square part[PARTS<T>];

    DEVICE static Parts of(Sums numbers) {
        Parts parts;
        EACH(p, PARTS<T>) EACH(j, 4) parts.part[p].x[j] = take_bf16(numbers.x[2 * j], numbers.x[2 * j + 1]);
        return parts;
    }
};

template <bool Mirrored = false> DEVICE void add_product(Sums &sums, const Parts<bf16> &a, const Parts<bf16> &b) {
    add_product(sums, a.part[0], b.part[0]);
}

// Of the nine products of parts, the three smallest are below f32's precision. Tensor cores truncate their sums, so the
// other six are added up from the smallest, and apart from the running total. `Mirrored` takes them in the order of the
// product b · aᵀ, so that each sum is rounded as it is there.
template <bool Mirrored = false> DEVICE void add_product(Sums &sums, const Parts<float> &a, const Parts<float> &b) {
    Sums own{};
    UNROLL() for (int order = 2; order >= 0; order--) EACH(step, order + 1) {
        int p = Mirrored ? order - step : step;
        add_product(own, a.part[p], b.part[order - p]);
    }
    EACH(i, 8) sums.x[i] += own.x[i];
}
#endif
