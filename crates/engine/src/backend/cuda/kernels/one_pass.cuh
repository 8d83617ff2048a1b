// Attention's forward pass in one sweep over the keys, with an online softmax (Dao 2023), on tensor cores.
//
// Each warp keeps 16 rows' scores and outputs in registers. It cannot make a mass-matched cut, which needs a query's
// whole softmax first.
#pragma once
#include "head_rows.cuh"

// If the grid would be small, the keys are divided into spans, each with blocks of its own. Their outputs are then
// partial: for each span and head of a query, the weighted sum of the values and the softmax so far.
// This joins the partial outputs `sums`, [spans, heads, head_dim], where `heads` counts those of all the queries.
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
// The keys that are scored in one step. In f32 they take three times the shared memory, and six times the products.
template <class T> constexpr int STEP_KEYS = std::is_same_v<T, float> ? 16 : 64;

// A block's shared memory, as `Variant::shared_bytes` in one_pass.rs counts it.
template <class T, int Width> struct Staged {
    Vectors<T, BLOCK_ROWS, Width> q;
    Vectors<T, STEP_KEYS<T>, Width> k, v;
};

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
    GridPlace place{gridDim.x - 1 - blockIdx.x};
    int span = place.next_index(arguments.spans);
    int group = place.next_index(arguments.groups);
    int kv_head = place.next_index(a.kv_heads);
    const Rows<T> rows(a, place.rest, kv_head, group * BLOCK_ROWS, BLOCK_ROWS);
    if (rows.count <= 0) return;
    int start = span * int(arguments.span_keys), end = start + int(arguments.span_keys);
    if (end > rows.keys_seen()) end = rows.keys_seen();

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
        if (first_key == start) staged.q.divide_into_parts();
        staged.k.divide_into_parts();
        __syncthreads();
        start_load(staged.v, a.v, first_key);
        Sums scores[KEYS / SQUARE] = {};
        UNROLL(UNROLLED<T>) for (int column = 0; has_rows && column < Width; column += SQUARE) {
            Parts<T> q = staged.q.template square<PLAIN>(warp_row, column);
            EACH(s, KEYS / SQUARE) add_product(scores[s], q, staged.k.template square<PLAIN>(s * SQUARE, column));
        }
        finish_copies();
        staged.v.divide_into_parts();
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
        staged.v.add_weighted(out, scores, 0, a.head_dim);
    }

    EACH(half, 2) {
        Running softmax{softmaxes[half].highest, over_lanes<4>(softmaxes[half].total, Sum{})};
        int row = warp_row + Sums::row(2 * half);
        if (row >= rows.count) continue;
        u64 number = span * arguments.queries * a.heads + rows.number(row);
        bool is_partial = arguments.spans > 1;
        if (is_partial && Sums::column(0) == 0) arguments.softmaxes[number] = softmax;
        if (is_partial) store_row(arguments.sums + number * a.head_dim, out, half, a.head_dim, 1);
        else store_row(arguments.out + number * a.head_dim, out, half, a.head_dim, 1 / softmax.total);
    }
}
#endif
