// What attention's kernels on tensor cores share: rows, their edges, their softmaxes, and vectors in shared memory.
//
// The query heads that share a key-value head are handled together: a *row* here is one such head of one query, so even
// a lone query, as in decoding, fills several rows of a square.
#pragma once
#include "attention.cuh"

// A row's softmax over the keys so far.
struct Running {
    float highest;
    // The sum of exp(score - highest).
    float total;
};

#if HAS_BF16
// Each of a block's warps takes one square's rows.
constexpr int BLOCK_ROWS = TILE_THREADS / WARP * SQUARE;
// How far the loops over a tile are unrolled. With more, the widest heads would run out of registers.
template <class T> constexpr int UNROLLED = std::is_same_v<T, float> ? 1 : 4;

// Vectors of T in shared memory, padded with zeros to `Width`, in a tile for each of their parts.
template <class T, int Rows, int Width> struct Vectors {
    // The 16 bytes after each row put neighbouring rows in different banks.
    static constexpr int STRIDE = Width + 8;
    bf16 numbers[PARTS<T>][Rows * STRIDE];

    // Each thread loads runs of eight numbers. `work` gets a run's row and first column.
    template <class Work> DEVICE static void for_own_runs(Work work) {
        UNROLL(UNROLLED<T>) for (int i = threadIdx.x * 8; i < Rows * Width; i += TILE_THREADS * 8) work(i / Width, i % Width);
    }
    DEVICE Pack<u32, 4> &run_at(int part, int row, int column) {
        return *reinterpret_cast<Pack<u32, 4> *>(&numbers[part][row * STRIDE + column]);
    }

    // Starts to load `count` vectors, the i-th from at(i). `width` is a multiple of 8. Eight numbers in f32 take the
    // places of their first two parts, until `divide_into_parts`.
    template <class At> DEVICE void start_load(int count, int width, At at) {
        for_own_runs([&](int row, int column) {
            EACH(half, int(sizeof(T) / sizeof(bf16))) {
                if (row >= count || column >= width) run_at(half, row, column) = {};
                else start_copy(&run_at(half, row, column), at(row) + column + 4 * half);
            }
        });
    }

    // This follows `finish_copies`. It needs no barrier before it, since a thread touches only what it has loaded.
    DEVICE void divide_into_parts() {
        if constexpr (std::is_same_v<T, float>) for_own_runs([&](int row, int column) {
            Pack<u32, 4> words[2] = {run_at(0, row, column), run_at(1, row, column)};
            float rest[8];
            EACH(j, 8) rest[j] = __uint_as_float(words[j / 4].x[j % 4]);
            EACH(p, PARTS<T>) {
                Pack<u32, 4> part;
                EACH(j, 4) part.x[j] = take_bf16(rest[2 * j], rest[2 * j + 1]);
                run_at(p, row, column) = part;
            }
        });
    }

    template <Order Stored> DEVICE Parts<T> square(int row, int column) {
        Parts<T> parts;
        EACH(p, PARTS<T>) parts.part[p] = load_square<Stored>(Tile<bf16>{numbers[p], STRIDE}, row, column);
        return parts;
    }

    // sums += weights · vectors, in the columns from `first_column`. The vectors are `width` long.
    template <int Squares> DEVICE void add_weighted(Sums (&sums)[Squares], const Sums *weights, int first_column, int width) {
        EACH(s, Rows / SQUARE) {
            Parts<T> parts = Parts<T>::of(weights[s]);
            EACH(d, Squares) {
                int column = first_column + d * SQUARE;
                // In f32 this branch keeps nvcc from overlapping more products than it has registers for.
                if (Width * PARTS<T> > 256 && d % 2 == 0 && column >= width) break;
                add_product(sums[d], parts, square<TRANSPOSED>(column, s * SQUARE));
            }
        }
    }
};

// Writes a lane's numbers in one of its two rows of some squares, times a factor, as far as the row is `width` long.
template <class T, int Squares> DEVICE void store_row(T *row, const Sums (&sums)[Squares], int half, int width, float factor) {
    EACH(d, Squares) EACH(side, 2) {
        int i = 4 * side + 2 * half, column = d * SQUARE + Sums::column(i);
        if (column < width) store(row + column, Pack<float, 2>{{factor * sums[d].x[i], factor * sums[d].x[i + 1]}});
    }
}

// A block's number, which is read as its indices in a grid of several dimensions, from the last.
struct GridPlace {
    u32 rest;

    DEVICE int next_index(u32 count) {
        u32 index = rest % count;
        rest /= count;
        return index;
    }
};

// Some of the rows that one segment has for one key-value head.
template <class T> struct Rows {
    const Attention<T> &a;
    Segment segment;
    int kv_head, sharing, first, count;

    // Up to `most` rows from the `first`. If the segment has no such row, `count` is not positive.
    DEVICE Rows(const Attention<T> &a, u32 segment_number, int kv_head, int first, int most)
        : a(a), segment(a.segments[segment_number]), kv_head(kv_head), sharing(u32(a.heads) / u32(a.kv_heads)), first(first) {
        int left = int(segment.query_count) * sharing - first;
        count = left < most ? left : most;
    }

    // A row's query within the segment. The rows that only fill up a square repeat the last real one.
    DEVICE int query(int row) const { return (first + (row < count ? row : count - 1)) / sharing; }
    DEVICE int head(int row) const { return kv_head * sharing + (first + row) % sharing; }
    DEVICE int own_key(int row) const { return segment.key_count - segment.query_count + query(row); }
    // The keys up to the last row's own.
    DEVICE int keys_seen() const { return own_key(count - 1) + 1; }
    // A row's number among all the heads of all the queries.
    DEVICE u64 number(int row) const { return (segment.first_query + query(row)) * a.heads + head(row); }

    DEVICE const T *vector_of(const T *keys_or_values, int key) const {
        return keys_or_values + (a.keys[segment.first_key + key] * a.kv_heads + kv_head) * a.head_dim;
    }

    // Whether every row sees all of some keys, with no cut, cap or dropout.
    DEVICE bool see_plainly(int first_key, int keys) const {
        bool has_options = segment.first_cut != NONE || a.cap.value > 0 || a.dropout.keys;
        return !has_options && first_key + keys - 1 <= own_key(0) && own_key(count - 1) - first_key < int(a.window);
    }
};

// The edges from one row, where they are not plain.
template <class T> struct EdgesFrom {
    const Attention<T> &a;
    // The row's cut mode, and after it at every TILE-th place its words of cut keys. Null if the segment has no cuts.
    const u32 *cuts;
    int own_key;
    u32 dropout_key;

    DEVICE EdgesFrom(const Rows<T> &rows, int row) : a(rows.a), own_key(rows.own_key(row)) {
        const Segment &segment = rows.segment;
        cuts = segment.first_cut == NONE ? nullptr : a.cuts + segment.first_cut + rows.query(row);
        dropout_key = a.dropout.keys ? Mask::derive(a.dropout.keys[segment.first_query + rows.query(row)], rows.head(row)) : 0;
    }

    DEVICE bool is_cut(int key) const { return cuts && key <= own_key && cuts[(1 + key / TILE) * TILE] >> key % TILE & 1; }

    // An edge's score, or minus infinity if the softmax leaves the key out.
    DEVICE float score(int key, float product) const {
        bool is_seen = key <= own_key && own_key - key < int(a.window);
        return is_seen && !(is_cut(key) && cuts[0] == RENORMALIZE) ? a.score(product) : -INFINITY;
    }

    // What an edge's weight is multiplied by after the softmax.
    DEVICE float factor(int key) const {
        return is_cut(key) ? 0.f : a.dropout.keys ? a.dropout.factor(dropout_key, own_key - key) : 1.f;
    }
};

DEVICE float exponential(float x) { return exp2f(x * 1.44269504f); }

// Takes a step's scores into the softmaxes of a lane's two rows, and turns them into exp(score - highest). What has been
// summed so far is rescaled to the new highest score.
template <int Steps, int Squares> DEVICE void absorb(Running (&softmaxes)[2], Sums (&scores)[Steps], Sums (&out)[Squares]) {
    float highest[2] = {softmaxes[0].highest, softmaxes[1].highest}, factors[2];
    EACH(s, Steps) EACH(i, 8) highest[Sums::half(i)] = fmaxf(highest[Sums::half(i)], scores[s].x[i]);
    EACH(half, 2) {
        highest[half] = over_lanes<4>(highest[half], Highest{});
        factors[half] = exponential(softmaxes[half].highest - highest[half]);
        softmaxes[half] = {highest[half], softmaxes[half].total * factors[half]};
    }
    EACH(s, Squares) EACH(i, 8) out[s].x[i] *= factors[Sums::half(i)];
    EACH(s, Steps) EACH(i, 8) {
        scores[s].x[i] = exponential(scores[s].x[i] - highest[Sums::half(i)]);
        softmaxes[Sums::half(i)].total += scores[s].x[i];
    }
}
#endif
