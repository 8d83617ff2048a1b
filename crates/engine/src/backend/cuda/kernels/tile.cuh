// Small matrices in shared memory, and their products, for a block of four warps.
#pragma once
#include "tensor_cores.cuh"

// A tile's rows, and how many of them each warp loads and stores.
constexpr int TILE = 32;
constexpr int TILE_THREADS = 128;
constexpr int WARP_ROWS = TILE / (TILE_THREADS / WARP);

// Takes a tile from the start of `memory`. The 16 bytes after each row put neighbouring rows in different banks.
template <class T> DEVICE Tile<T> carve(char *&memory, int columns) {
    Tile<T> tile{reinterpret_cast<T *>(memory), columns + 16 / int(sizeof(T))};
    memory += TILE * tile.stride * sizeof(T);
    return tile;
}

// Fills `padded` columns of a tile: `count` rows of `width` numbers, the i-th of them at row_at(i), and zeros around.
template <class T, class RowAt> DEVICE void load_tile(Tile<T> tile, int count, int width, int padded, RowAt row_at) {
    int first_row = threadIdx.x / WARP * WARP_ROWS;
    in_packs(width, [&](auto size) {
        using Numbers = Pack<T, decltype(size)::count>;
        for (int column = threadIdx.x % WARP * size.count; column < padded; column += WARP * size.count) {
            // All the loads are under way before the first store waits for one.
            Numbers packs[WARP_ROWS] = {};
            EACH(r, WARP_ROWS) {
                bool is_inside = first_row + r < count && column < width;
                if (is_inside) packs[r] = *reinterpret_cast<const Numbers *>(row_at(first_row + r) + column);
            }
            EACH(r, WARP_ROWS) *reinterpret_cast<Numbers *>(&tile(first_row + r, column)) = packs[r];
        }
    });
}

// Writes the first `width` numbers of a tile's first `count` rows, the i-th of them to row_at(i).
template <class RowAt> DEVICE void store_tile(Tile<float> tile, int count, int width, RowAt row_at) {
    in_packs(width, [&](auto size) {
        for (int row = threadIdx.x / WARP; row < count; row += TILE_THREADS / WARP)
            for (int column = threadIdx.x % WARP * size.count; column < width; column += WARP * size.count)
                store(row_at(row) + column, load(size, &tile(row, column)));
    });
}

// Numbers i to i + 3 of a tile's row, or of its column.
template <bool OfRow> DEVICE Pack<float, 4> four_numbers(Tile<float> tile, int line, int i) {
    if constexpr (OfRow) {
        return load(PackSize<4>{}, &tile(line, i));
    } else {
        Pack<float, 4> pack;
        EACH(j, 4) pack.x[j] = tile(i + j, line);
        return pack;
    }
}

// c[TILE, columns] = a[TILE, depth] · b[depth, columns], or with `accumulate` that is added to c. Both sizes are
// multiples of SQUARE. A thread takes a column of its warp's rows.
template <Order A, Order B>
DEVICE void multiply(Tile<float> c, Tile<float> a, Tile<float> b, int columns, int depth, bool accumulate) {
    int first_row = threadIdx.x / WARP * WARP_ROWS;
    for (int column = threadIdx.x % WARP; column < columns; column += WARP) {
        float sums[WARP_ROWS];
        EACH(r, WARP_ROWS) sums[r] = accumulate ? c(first_row + r, column) : 0.f;
        UNROLL(2) for (int i = 0; i < depth; i += 4) {
            Pack<float, 4> right = four_numbers<B == TRANSPOSED>(b, column, i);
            EACH(r, WARP_ROWS) {
                Pack<float, 4> left = four_numbers<A == PLAIN>(a, first_row + r, i);
                EACH(j, 4) sums[r] += left.x[j] * right.x[j];
            }
        }
        EACH(r, WARP_ROWS) c(first_row + r, column) = sums[r];
    }
}

#if HAS_BF16
// The product c = a · b, or with `accumulate` c += a · b, on tensor cores. A warp takes a square of c at a time.
template <Order A, Order B>
DEVICE void multiply(Tile<float> c, Tile<bf16> a, Tile<bf16> b, int columns, int depth, bool accumulate) {
    constexpr Order B_TRANSPOSED = B == PLAIN ? TRANSPOSED : PLAIN;
    constexpr int SQUARES_DOWN = TILE / SQUARE;
    for (int square = threadIdx.x / WARP; square < SQUARES_DOWN * columns / SQUARE; square += TILE_THREADS / WARP) {
        int row = square % SQUARES_DOWN * SQUARE;
        int column = square / SQUARES_DOWN * SQUARE;
        auto pair_at = [&](int i) { return reinterpret_cast<Pack<float, 2> *>(&c(row + Sums::row(i), column + Sums::column(i))); };
        Sums sums{};
        if (accumulate) EACH(j, 4) EACH(i, 2) sums.x[2 * j + i] = pair_at(2 * j)->x[i];
        for (int i = 0; i < depth; i += SQUARE)
            add_product(sums, load_square<A>(a, row, i), load_square<B_TRANSPOSED>(b, column, i));
        EACH(j, 4) *pair_at(2 * j) = {{sums.x[2 * j], sums.x[2 * j + 1]}};
    }
}
#endif
