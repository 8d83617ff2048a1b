// Attention's backward pass on tensor cores. For the edge from a row to a key:
//
//     p        = softmax(score(q · k))
//     weight   = p · factor                      the factor is that of any cut or dropout
//     dp       = (dy · v) · factor
//     dproduct = p · (dp − Σ p · dp) · slope     the sum is over the row's keys; the slope is d score / d (q · k)
//
// Then dq = Σ dproduct · k over keys, and dk = Σ dproduct · q and dv = Σ weight · dy over rows. One kernel sums over keys
// and another over rows, so that each sum stays in one warp's registers (Dao 2023) and needs no atomics.
// A layout with a mass-matched cut goes to `attend_back` instead.
#pragma once
#include "head_rows.cuh"

#if HAS_BF16
// What the gradient of an edge depends on, besides its row's softmax.
struct EdgeTerms {
    float score, factor, slope;

    template <class T> DEVICE static EdgeTerms plain(const Attention<T> &a, float product) {
        return {a.scaled(product), 1, a.scale.value};
    }
    template <class T> DEVICE static EdgeTerms of(const EdgesFrom<T> &from, int key, float product) {
        float score = from.score(key, product);
        return {score, from.factor(key), from.a.slope(score)};
    }
};

// A row's whole softmax, which `query_gradients` finds and `key_gradients` reads. All zeros give no weight to any key.
struct alignas(16) RowSoftmax {
    float highest, inverse_total;
    // Σ p · dp
    float mean;

    DEVICE float probability(const EdgeTerms &edge) const { return exponential(edge.score - highest) * inverse_total; }
    DEVICE float dproduct(const EdgeTerms &edge, float dweight) const {
        return probability(edge) * (dweight * edge.factor - mean) * edge.slope;
    }
};

// A block holds BLOCK_ROWS rows or keys, and this many of the other kind pass by in each step.
template <class T> constexpr int PASSING = std::is_same_v<T, float> ? 16 : 32;

// The q and the dy of some rows, or the k and the v of some keys.
template <class T, int Count, int Width> struct Operands {
    Vectors<T, Count, Width> of_scores, of_dweights;

    DEVICE void start_load_rows(const Rows<T> &rows, const T *dy) {
        const Attention<T> &a = rows.a;
        of_scores.start_load(rows.count, a.head_dim, [&](int row) { return a.q + rows.number(row) * a.head_dim; });
        of_dweights.start_load(rows.count, a.head_dim, [&](int row) { return dy + rows.number(row) * a.head_dim; });
    }
    // at(tensor, i) is where the i-th key's vector lies in k or in v.
    template <class At> DEVICE void start_load_keys(const Attention<T> &a, int count, At at) {
        of_scores.start_load(count, a.head_dim, [&](int i) { return at(a.k, i); });
        of_dweights.start_load(count, a.head_dim, [&](int i) { return at(a.v, i); });
    }
    DEVICE void divide_into_parts() { of_scores.divide_into_parts(), of_dweights.divide_into_parts(); }
};

template <class T, int Width> struct Passing : Operands<T, PASSING<T>, Width> {
    // The softmaxes of the passing rows. Passing keys leave this unused.
    RowSoftmax softmaxes[PASSING<T>];
};

// The products q · k and dy · v, between a warp's held vectors and the passing ones.
template <class T> struct EdgeProducts {
    static constexpr int SQUARES = PASSING<T> / SQUARE;
    Sums scores[SQUARES], dweights[SQUARES];
};

// A block's shared memory, as `shared_bytes` in gradients.rs counts it.
template <class T, int Width> struct Stages {
    Operands<T, BLOCK_ROWS, Width> held;
    Passing<T, Width> passing[2];
};

// Brings one step's vectors after another past the held ones. While one step is computed, the next is loading.
template <class T, int Width> struct Pipeline {
    Stages<T, Width> &stages;
    // Which of the two stages is filled next. No warp still reads it, since all have passed the last step's barrier.
    int turn = 0;
    bool is_first_step = true;

    template <class Step, class Load, class Work> DEVICE void sweep(Step step, Load start_load, Work work) {
        start_load(step, stages.passing[turn]);
        for (bool has_more = true; has_more;) {
            Passing<T, Width> &ready = stages.passing[turn];
            finish_copies();
            if (is_first_step) stages.held.divide_into_parts();
            ready.divide_into_parts();
            __syncthreads();
            turn = 1 - turn;
            is_first_step = false;
            Step next = step;
            has_more = next.advance();
            if (has_more) start_load(next, stages.passing[turn]);
            work(step, ready);
            step = next;
        }
    }

    // An edge's products come out the same whether rows or keys are held. Otherwise its weight could be over 1.
    template <bool KeysAreHeld> DEVICE EdgeProducts<T> products_with(Passing<T, Width> &passing) const {
        int first_held = threadIdx.x / WARP * SQUARE;
        EdgeProducts<T> products{};
        UNROLL(UNROLLED<T>) for (int column = 0; column < Width; column += SQUARE) {
            auto add = [&](Sums *sums, auto &held, auto &others) {
                Parts<T> own = held.template square<PLAIN>(first_held, column);
                EACH(s, products.SQUARES)
                    add_product<KeysAreHeld>(sums[s], own, others.template square<PLAIN>(s * SQUARE, column));
            };
            add(products.scores, stages.held.of_scores, passing.of_scores);
            add(products.dweights, stages.held.of_dweights, passing.of_dweights);
        }
        return products;
    }
};

// Some of a segment's keys, from `first`.
template <class T> struct KeyStep {
    int first, end;

    DEVICE bool advance() { return (first += PASSING<T>) < end; }
};

// Writes dq, and each row's softmax. The grid is [segments, kv_heads, groups of BLOCK_ROWS rows].
template <class T> struct QueryGradients {
    Attention<T> attention;
    const T *dy;
    T *dq;
    RowSoftmax *softmaxes;
    u64 groups;
};
template <int Width, class T> DEVICE void query_gradients(const QueryGradients<T> &arguments) {
    const Attention<T> &a = arguments.attention;
    // A prompt's last segments have the most keys, so they start first.
    GridPlace place{gridDim.x - 1 - blockIdx.x};
    int group = place.next_index(arguments.groups);
    int kv_head = place.next_index(a.kv_heads);
    const Rows<T> rows(a, place.rest, kv_head, group * BLOCK_ROWS, BLOCK_ROWS);
    if (rows.count <= 0) return;
    int warp_row = threadIdx.x / WARP * SQUARE;

    SHARED_MEMORY(shared);
    Pipeline<T, Width> pipeline{*reinterpret_cast<Stages<T, Width> *>(shared)};
    pipeline.stages.held.start_load_rows(rows, arguments.dy);

    // In each step, `at_edge` gets every edge of this lane: its terms, which of the lane's two rows it is from, and its
    // two products, which it may overwrite. Then `after_edges` gets all the step's products, and its keys.
    auto sweep_keys = [&](auto at_edge, auto after_edges) {
        auto start_load = [&](KeyStep<T> step, Passing<T, Width> &keys) {
            keys.start_load_keys(a, step.end - step.first, [&](const T *x, int i) { return rows.vector_of(x, step.first + i); });
        };
        pipeline.sweep(KeyStep<T>{0, rows.keys_seen()}, start_load, [&](KeyStep<T> step, Passing<T, Width> &keys) {
            if (warp_row >= rows.count) return;
            EdgeProducts<T> products = pipeline.template products_with<false>(keys);
            auto for_each_edge = [&](auto terms) {
                EACH(s, products.SQUARES) EACH(i, 8) {
                    float &score = products.scores[s].x[i], &dweight = products.dweights[s].x[i];
                    at_edge(terms(Sums::half(i), step.first + s * SQUARE + Sums::column(i), score), Sums::half(i), score, dweight);
                }
            };
            if (rows.see_plainly(step.first, PASSING<T>)) {
                for_each_edge([&](int, int, float product) { return EdgeTerms::plain(a, product); });
            } else {
                const EdgesFrom<T> edges[2] = {{rows, warp_row + Sums::row(0)}, {rows, warp_row + Sums::row(2)}};
                for_each_edge([&](int half, int key, float product) { return EdgeTerms::of(edges[half], key, product); });
            }
            after_edges(products, keys);
        });
    };

    // The first sweep finds the softmaxes. `along` adds up exp(score - highest) · dp.
    Running running[2] = {{LOWEST, 0}, {LOWEST, 0}};
    Sums along[1] = {};
    sweep_keys(
        [](const EdgeTerms &edge, int, float &score, float &dweight) { score = edge.score, dweight *= edge.factor; },
        [&](EdgeProducts<T> &products, Passing<T, Width> &) {
            absorb(running, products.scores, along);
            EACH(s, products.SQUARES) EACH(i, 8) along[0].x[i] += products.scores[s].x[i] * products.dweights[s].x[i];
        });
    RowSoftmax softmaxes[2];
    EACH(half, 2) {
        float own = 0;
        EACH(i, 8) if (Sums::half(i) == half) own += along[0].x[i];
        float inverse_total = 1 / over_lanes<4>(running[half].total, Sum{});
        softmaxes[half] = {running[half].highest, inverse_total, over_lanes<4>(own, Sum{}) * inverse_total};
    }

    // The second sweep puts each edge's dproduct in the place of its dweight, and adds up dq.
    Sums dq[Width / SQUARE] = {};
    sweep_keys(
        [&](const EdgeTerms &edge, int half, float &, float &dweight) { dweight = softmaxes[half].dproduct(edge, dweight); },
        [&](EdgeProducts<T> &products, Passing<T, Width> &keys) { keys.of_scores.add_weighted(dq, products.dweights, 0, a.head_dim); });

    EACH(half, 2) {
        int row = warp_row + Sums::row(2 * half);
        if (row >= rows.count) continue;
        if (Sums::column(0) == 0) arguments.softmaxes[rows.number(row)] = softmaxes[half];
        store_row(arguments.dq + rows.number(row) * a.head_dim, dq, half, a.head_dim, 1);
    }
}

// The keys are divided into *chunks* of BLOCK_ROWS. In an overlap, a chunk's keys from `start` to before `end` are also a
// segment's keys from `first_key`.
struct Overlap {
    int segment, start, end, first_key;
};

// Some of a chunk's overlaps. A chunk that many segments see has several tasks.
struct KeyTask {
    u32 key_count, first_overlap, overlap_count;
};

// Some of the rows of an overlap's segment, from `first`.
template <class T> struct RowStep {
    const Attention<T> *a;
    int kv_head;
    const Overlap *overlap, *end;
    int first;

    DEVICE Rows<T> rows() const { return {*a, u32(overlap->segment), kv_head, first, PASSING<T>}; }
    DEVICE bool advance() {
        first += PASSING<T>;
        if (rows().count <= 0) first = 0, overlap++;
        return overlap != end;
    }
};

// A warp has registers for this many columns of dk and of dv. Wider heads take two blocks, which both compute the scores.
constexpr int MOST_COLUMNS = 128;

// Writes each task's share of dk and of dv, as [tasks · BLOCK_ROWS, kv_heads, head_dim], for `sum_rows` to add up.
// The grid is [tasks, kv_heads, groups of MOST_COLUMNS columns]. Here a square's rows are keys, and its columns are rows.
template <class T> struct KeyGradients {
    Attention<T> attention;
    const T *dy;
    const RowSoftmax *softmaxes;
    const KeyTask *tasks;
    const Overlap *overlaps;
    // For each task, its chunk's BLOCK_ROWS places in k and v.
    const u32 *chunks;
    float *dk, *dv;
};
template <int Width, class T> DEVICE void key_gradients(const KeyGradients<T> &arguments) {
    constexpr int COLUMNS = Width < MOST_COLUMNS ? Width : MOST_COLUMNS;
    // A place among a segment's keys that no query sees.
    constexpr int UNSEEN = 1 << 30;
    const Attention<T> &a = arguments.attention;
    GridPlace place{blockIdx.x};
    int first_column = place.next_index(Width / COLUMNS) * COLUMNS;
    int kv_head = place.next_index(a.kv_heads);
    const KeyTask task = arguments.tasks[place.rest];
    int warp_key = threadIdx.x / WARP * SQUARE;
    auto vector_at = [&](u64 row) { return (row * a.kv_heads + kv_head) * a.head_dim; };

    SHARED_MEMORY(shared);
    Pipeline<T, Width> pipeline{*reinterpret_cast<Stages<T, Width> *>(shared)};
    const u32 *chunk = arguments.chunks + u64(place.rest) * BLOCK_ROWS;
    pipeline.stages.held.start_load_keys(a, task.key_count, [&](const T *x, int i) { return x + vector_at(chunk[i]); });

    auto start_load = [&](const RowStep<T> &step, Passing<T, Width> &passing) {
        const Rows<T> rows = step.rows();
        passing.start_load_rows(rows, arguments.dy);
        int row = threadIdx.x;
        if (row < rows.count) start_copy(&passing.softmaxes[row], arguments.softmaxes + rows.number(row));
        else if (row < PASSING<T>) passing.softmaxes[row] = {};
    };

    Sums dk[COLUMNS / SQUARE] = {}, dv[COLUMNS / SQUARE] = {};
    const Overlap *overlaps = arguments.overlaps + task.first_overlap;
    const RowStep<T> first_step{&a, kv_head, overlaps, overlaps + task.overlap_count, 0};
    pipeline.sweep(first_step, start_load, [&](const RowStep<T> &step, Passing<T, Width> &passing) {
        const Rows<T> rows = step.rows();
        const Overlap overlap = *step.overlap;
        // A held key's place among the segment's keys.
        auto key_of = [&](int held) { return overlap.first_key + held - overlap.start; };
        bool sees_none = warp_key + SQUARE <= overlap.start || warp_key >= overlap.end || key_of(warp_key) >= rows.keys_seen();
        if (sees_none) return;

        // Each edge's weight takes the place of its score, and its dproduct that of its dweight.
        EdgeProducts<T> products = pipeline.template products_with<true>(passing);
        auto for_each_edge = [&](auto terms) {
            EACH(s, products.SQUARES) EACH(i, 8) {
                int row = s * SQUARE + Sums::column(i);
                float &score = products.scores[s].x[i], &dweight = products.dweights[s].x[i];
                const EdgeTerms edge = terms(row, warp_key + Sums::row(i), score);
                const RowSoftmax softmax = passing.softmaxes[row];
                score = softmax.probability(edge) * edge.factor;
                dweight = softmax.dproduct(edge, dweight);
            }
        };
        auto is_shared = [&](int held) { return overlap.start <= held && held < overlap.end; };
        if (is_shared(warp_key) && is_shared(warp_key + SQUARE - 1) && rows.see_plainly(key_of(warp_key), SQUARE)) {
            for_each_edge([&](int, int, float product) { return EdgeTerms::plain(a, product); });
        } else {
            for_each_edge([&](int row, int held, float product) {
                return EdgeTerms::of(EdgesFrom<T>(rows, row), is_shared(held) ? key_of(held) : UNSEEN, product);
            });
        }
        passing.of_dweights.add_weighted(dv, products.scores, first_column, a.head_dim);
        passing.of_scores.add_weighted(dk, products.dweights, first_column, a.head_dim);
    });

    EACH(half, 2) {
        u64 at = vector_at(u64(place.rest) * BLOCK_ROWS + warp_key + Sums::row(2 * half)) + first_column;
        store_row(arguments.dk + at, dk, half, int(a.head_dim) - first_column, 1);
        store_row(arguments.dv + at, dv, half, int(a.head_dim) - first_column, 1);
    }
}
#endif
