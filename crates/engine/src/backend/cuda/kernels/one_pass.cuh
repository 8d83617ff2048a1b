// Attention's forward pass in one sweep over the keys, with an online softmax (Dao 2023), on tensor cores.
//
// The query heads that share a key-value head are handled together: a *row* here is one such head of one query, so even
// a lone query, as in decoding, fills several rows of a square. Each warp keeps 16 rows' scores and outputs in registers.
// It cannot make a mass-matched cut, which needs a query's whole softmax first.
#pragma once
#include "attention.cuh"

// If the grid would be small, the keys are divided into spans, each with blocks of its own. Their outputs are then
// partial: for each span and head of a query, the weighted sum of the values, and this.
struct Running {
    float highest;
    // The sum of exp(score - highest).
    float total;
};

// Joins the partial outputs `sums`, [spans, heads, head_dim], where `heads` counts those of all the queries.
template <class T> struct JoinSpans {
    const float *sums;
    const Running *softmaxes;
    T *out;
    u64 spans, heads, head_dim;
};
template <class T> DEVICE void join_spans(const JoinSpans<T> &a) {
    for_each_pack(a.heads * a.head_dim, a.head_dim, [&](auto size, u64 i) {
        const Running *own = a.softmaxes + i / a.head_dim;
        float highest = LOWEST, total = 0;
        for (u64 span = 0; span < a.spans; span++) highest = fmaxf(highest, own[span * a.heads].highest);
        auto sum = zeros(size);
        for (u64 span = 0; span < a.spans; span++) {
            float factor = expf(own[span * a.heads].highest - highest);
            total += factor * own[span * a.heads].total;
            auto partial = load(size, a.sums + span * a.heads * a.head_dim + i);
            sum = map([&](float before, float x) { return before + factor * x; }, sum, partial);
        }
        store(a.out + i, map([&](float x) { return x / total; }, sum));
    });
}

#if HAS_BF16
constexpr int BLOCK_ROWS = TILE_THREADS / WARP * SQUARE;
// The keys that are scored in one step. In f32 they take three times the shared memory, and six times the products.
template <class T> constexpr int STEP_KEYS = std::is_same_v<T, float> ? 16 : 64;
// How far the loops over a tile are unrolled. With more, the widest heads would run out of registers.
template <class T> constexpr int UNROLLED = std::is_same_v<T, float> ? 1 : 4;

// Vectors of T in shared memory, padded with zeros to `Width`, in a tile for each of their parts.
template <class T, int Rows, int Width> struct Vectors {
    // The 16 bytes after each row put neighbouring rows in different banks.
    static constexpr int STRIDE = Width + 8;
    bf16 numbers[PARTS<T>][Rows * STRIDE];

    // Starts to load `count` vectors, the i-th from at(i). `width` is a multiple of 8.
    template <class At> DEVICE void start_load(int count, int width, At at) {
        UNROLL(UNROLLED<T>) for (int i = threadIdx.x * 8; i < Rows * Width; i += TILE_THREADS * 8) {
            int row = i / Width, column = i % Width;
            auto place = [&](int part) { return reinterpret_cast<Pack<u32, 4> *>(&numbers[part][row * STRIDE + column]); };
            if (row >= count || column >= width) {
                EACH(p, PARTS<T>) *place(p) = {};
            } else if constexpr (std::is_same_v<T, bf16>) {
                start_copy(place(0), at(row) + column);
            } else {
                Pack<float, 8> rest = load(PackSize<8>{}, at(row) + column);
                EACH(p, PARTS<T>) {
                    Pack<u32, 4> part;
                    EACH(j, 4) part.x[j] = take_bf16(rest.x[2 * j], rest.x[2 * j + 1]);
                    *place(p) = part;
                }
            }
        }
    }

    template <Order Stored> DEVICE Parts<T> square(int row, int column) {
        Parts<T> parts;
        EACH(p, PARTS<T>) parts.part[p] = load_square<Stored>(Tile<bf16>{numbers[p], STRIDE}, row, column);
        return parts;
    }
};

// A block's shared memory, as `Variant::shared_bytes` in one_pass.rs counts it.
template <class T, int Width> struct Staged {
    Vectors<T, BLOCK_ROWS, Width> q;
    Vectors<T, STEP_KEYS<T>, Width> k, v;
};

// The rows of a block: some of those that one segment has for one key-value head.
template <class T> struct Rows {
    const Attention<T> &a;
    Segment segment;
    int kv_head, sharing, first, count;

    // A row's query within the segment. The rows that only fill up a square repeat the last real one.
    DEVICE int query(int row) const { return (first + (row < count ? row : count - 1)) / sharing; }
    DEVICE int head(int row) const { return kv_head * sharing + (first + row) % sharing; }
    DEVICE int own_key(int row) const { return segment.key_count - segment.query_count + query(row); }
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

// The grid is [segments, kv_heads, groups of BLOCK_ROWS rows, spans of `span_keys` keys]. With one span the result goes
// to `out`, and with more to `sums` and `softmaxes`, for `join_spans`.
template <class T> struct OnePass {
    Attention<T> attention;
    T *out;
    float *sums;
    Running *softmaxes;
    u64 queries, groups, spans, span_keys;
};
template <int Width, class T> DEVICE void one_pass(const OnePass<T> &arguments) {
    constexpr int KEYS = STEP_KEYS<T>;
    const Attention<T> &a = arguments.attention;
    // A prompt's last segments have the most keys, so they start first.
    u32 block = gridDim.x - 1 - blockIdx.x;
    auto next_index = [&](u32 count) {
        u32 index = block % count;
        block /= count;
        return int(index);
    };
    int span = next_index(arguments.spans), first_row = next_index(arguments.groups) * BLOCK_ROWS;
    int kv_head = next_index(a.kv_heads), sharing = u32(a.heads) / u32(a.kv_heads);
    Segment segment = a.segments[block];
    int rows_left = int(segment.query_count) * sharing - first_row;
    if (rows_left <= 0) return;
    const Rows<T> rows{a, segment, kv_head, sharing, first_row, rows_left < BLOCK_ROWS ? rows_left : BLOCK_ROWS};
    int start = span * int(arguments.span_keys), end = start + int(arguments.span_keys);
    if (end > rows.own_key(rows.count - 1)) end = rows.own_key(rows.count - 1) + 1;

    SHARED_MEMORY(shared);
    auto &staged = *reinterpret_cast<Staged<T, Width> *>(shared);
    auto start_load = [&](auto &vectors, const T *from, int first_key) {
        vectors.start_load(end - first_key, a.head_dim, [&](int i) { return rows.vector_of(from, first_key + i); });
    };
    if (start < end) {
        staged.q.start_load(rows.count, a.head_dim, [&](int row) { return a.q + rows.number(row) * a.head_dim; });
        start_load(staged.k, a.k, start);
    }

    int warp_row = threadIdx.x / WARP * SQUARE;
    bool has_rows = warp_row < rows.count;
    Running softmaxes[2] = {{LOWEST, 0}, {LOWEST, 0}};
    Sums out[Width / SQUARE] = {};
    // The values load while the keys are used, and the next keys while the values are.
    for (int first_key = start; first_key < end; first_key += KEYS) {
        finish_copies();
        __syncthreads();
        start_load(staged.v, a.v, first_key);
        Sums scores[KEYS / SQUARE] = {};
        UNROLL(UNROLLED<T>) for (int column = 0; has_rows && column < Width; column += SQUARE) {
            Parts<T> q = staged.q.template square<PLAIN>(warp_row, column);
            EACH(s, KEYS / SQUARE) add_product(scores[s], q, staged.k.template square<PLAIN>(s * SQUARE, column));
        }
        finish_copies();
        __syncthreads();
        if (first_key + KEYS < end) start_load(staged.k, a.k, first_key + KEYS);
        if (!has_rows) continue;

        auto for_each_edge = [&](auto work) {
            const EdgesFrom<T> edges[2] = {{rows, warp_row + Sums::row(0)}, {rows, warp_row + Sums::row(2)}};
            EACH(s, KEYS / SQUARE) EACH(i, 8) work(edges[Sums::half(i)], first_key + s * SQUARE + Sums::column(i), scores[s].x[i]);
        };
        bool is_plain = rows.see_plainly(first_key, KEYS);
        if (is_plain) EACH(s, KEYS / SQUARE) EACH(i, 8) scores[s].x[i] *= a.scale.value;
        else for_each_edge([](auto &from, int key, float &x) { x = from.score(key, x); });
        absorb(softmaxes, scores, out);
        if (!is_plain) for_each_edge([](auto &from, int key, float &x) { x *= from.factor(key); });
        EACH(s, KEYS / SQUARE) {
            Parts<T> weights = Parts<T>::of(scores[s]);
            EACH(d, Width / SQUARE) {
                // For the widest heads in f32 this branch keeps nvcc from overlapping more products than it has registers for.
                if (Width * PARTS<T> > 512 && d * SQUARE >= int(a.head_dim)) break;
                add_product(out[d], weights, staged.v.template square<TRANSPOSED>(d * SQUARE, s * SQUARE));
            }
        }
    }

    EACH(half, 2) {
        Running softmax{softmaxes[half].highest, over_lanes<4>(softmaxes[half].total, Sum{})};
        int row = warp_row + Sums::row(2 * half);
        if (row >= rows.count) continue;
        u64 number = span * arguments.queries * a.heads + rows.number(row);
        bool is_partial = arguments.spans > 1;
        if (is_partial && Sums::column(0) == 0) arguments.softmaxes[number] = softmax;
        float factor = is_partial ? 1.f : 1 / softmax.total;
        EACH(d, Width / SQUARE) EACH(side, 2) {
            int i = 4 * side + 2 * half, column = d * SQUARE + Sums::column(i);
            Pack<float, 2> pair{{factor * out[d].x[i], factor * out[d].x[i + 1]}};
            if (column >= int(a.head_dim)) continue;
            if (is_partial) store(arguments.sums + number * a.head_dim + column, pair);
            else store(arguments.out + number * a.head_dim + column, pair);
        }
    }
}
#endif
