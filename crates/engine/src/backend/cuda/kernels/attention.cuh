// Attention over the tree of rows. A block takes one segment's queries, against a tile of its keys at a time.
//
// A first sweep over the keys finds the sums that each query's softmax needs, and a second applies the weights. It
// starts from the last tile, whose scores are still there. These kernels read the weights, and serve what one_pass.cuh
// and gradients.cuh cannot: mass-matched cuts, heads of odd sizes, and cards with no bf16 or little shared memory.
#pragma once
#include "tile.cuh"

// A segment's keys are keys[first_key..][..key_count]; first_key is a multiple of TILE. Its last query sees the last
// key. Unless first_cut is NONE, cuts[first_cut..] has a CutMode for each of TILE queries, and then for each tile of
// keys a word for each query, with a bit set for each key that is cut.
struct Segment {
    u32 first_query, query_count, first_key, key_count, first_cut;
};

enum CutMode : u32 { RENORMALIZE, DROP, MASS_MATCHED };

template <class T> struct Attention {
    const T *q, *k, *v;
    const Segment *segments;
    const u32 *keys, *cuts;
    u64 heads, kv_heads, head_dim, window;
    // The scores' scale, and their soft cap, which a tanh applies unless it is 0.
    Real scale, cap;
    // The dropout of the attention weights, with a hash key for each query.
    Mask dropout;

    // Every sweep must find the same score for an edge, so nvcc may not fuse this product into a later sum.
    DEVICE float scaled(float product) const { return __fmul_rn(product, scale.value); }
    DEVICE float score(float product) const {
        return cap.value > 0 ? cap.value * tanhf(scaled(product) / cap.value) : scaled(product);
    }
    // A score's derivative with respect to its product q · k. It is 0 at the minus infinity of a key that is left out.
    DEVICE float slope(float score) const {
        float share = cap.value > 0 ? fmaxf(score / cap.value, -1.f) : 0.f;
        return scale.value * (1 - share * share);
    }
};

// Outside the products, a few neighbouring threads share a query, and each takes every QUERY_THREADS-th key.
constexpr int QUERY_THREADS = TILE_THREADS / TILE;
constexpr int THREAD_KEYS = TILE / QUERY_THREADS;

// One edge from a thread's query, in the tile at hand.
struct Edge {
    int key;
    // The edge's score, or minus infinity if the softmax leaves the key out.
    float score;
    bool is_cut;
};

// A sum over a query's edges, kept apart for the cut edges and for the others.
struct ByCut {
    float cut = 0, other = 0;

    DEVICE void add(const Edge &edge, float term) {
        cut += edge.is_cut ? term : 0.f;
        other += edge.is_cut ? 0.f : term;
    }
    DEVICE void scale(float factor) { cut *= factor, other *= factor; }
    DEVICE void sum_over_threads() {
        cut = over_lanes<QUERY_THREADS>(cut, Sum{});
        other = over_lanes<QUERY_THREADS>(other, Sum{});
    }
};

// A query's softmax p, and the weights w that its cut makes of it: w = p · factor.
struct Weighting {
    float highest, inverse_total;
    ByCut factor;
    // Backward, dp = dw · factor, and on cut edges `through_mass` more. `mean` is the sum of p · dp.
    float through_mass, mean;

    DEVICE float probability(const Edge &edge) const { return expf(edge.score - highest) * inverse_total; }
    DEVICE float factor_of(const Edge &edge) const { return edge.is_cut ? factor.cut : factor.other; }
    DEVICE float weight(const Edge &edge) const { return probability(edge) * factor_of(edge); }
    DEVICE float dscore(const Edge &edge, float dweight) const {
        float dprobability = dweight * factor_of(edge) + (edge.is_cut ? through_mass : 0.f);
        return probability(edge) * (dprobability - mean);
    }
};

enum Purpose { FORWARD, BACKWARD, WEIGHTS };

// A block's work on one segment and one key-value head.
template <Purpose For, class T> struct Sweep {
    const Attention<T> &a;
    Segment segment;
    int kv_head, head_dim, padded, last_tile;
    // This thread's query, within the segment.
    int query;
    CutMode mode;
    // The dropout hash key of this thread's query in the current head.
    u32 dropout_key = 0;
    // The tiles in shared memory, as `shared_bytes` in attention.rs counts them. The last three are backward only.
    Tile<T> q, k, v, weights;
    Tile<float> scores, out;
    Tile<T> dy, dscores;
    Tile<float> dweights;

    DEVICE Sweep(const Attention<T> &a, u32 segment_number, int kv_head) : a(a), kv_head(kv_head) {
        segment = a.segments[segment_number];
        head_dim = a.head_dim;
        padded = (head_dim + SQUARE - 1) / SQUARE * SQUARE;
        last_tile = (segment.key_count - 1) / TILE;
        query = threadIdx.x / QUERY_THREADS;
        mode = segment.first_cut == NONE ? RENORMALIZE : CutMode(a.cuts[segment.first_cut + query]);

        SHARED_MEMORY(shared);
        char *memory = shared;
        q = carve<T>(memory, padded);
        k = carve<T>(memory, padded);
        v = carve<T>(memory, padded);
        scores = carve<float>(memory, TILE);
        weights = in_place_of(scores, memory);
        out = carve<float>(memory, padded);
        dy = carve<T>(memory, padded);
        dweights = carve<float>(memory, TILE);
        dscores = in_place_of(dweights, memory);
    }

    // In f32 a thread writes its results over the numbers that it has read, which lets smaller cards take wider heads.
    DEVICE static Tile<T> in_place_of(Tile<float> read, char *&memory) {
        if constexpr (std::is_same_v<T, float>) return read;
        else return carve<T>(memory, TILE);
    }

    // Where one head of a query starts, in a tensor [queries, heads, head_dim].
    DEVICE u64 query_at(u32 row, int head) const { return (row * a.heads + head) * head_dim; }

    DEVICE void load_queries(Tile<T> tile, const T *x, int head) const {
        auto row_at = [&](int i) { return x + query_at(segment.first_query + i, head); };
        load_tile(tile, segment.query_count, head_dim, padded, row_at);
    }

    DEVICE void begin_head(int head) {
        load_queries(q, a.q, head);
        if (a.dropout.keys && query < int(segment.query_count))
            dropout_key = Mask::derive(a.dropout.keys[segment.first_query + query], head);
    }

    // How many positions back from this thread's query a key of a tile is.
    DEVICE int distance(int tile, int key) const {
        int own_key = segment.key_count - segment.query_count + query;
        return own_key - (tile * TILE + key);
    }

    // Applies any dropout to an edge's weight, or to the weight's gradient.
    DEVICE float dropped(int tile, const Edge &edge, float x) const {
        return a.dropout.keys ? x * a.dropout.factor(dropout_key, distance(tile, edge.key)) : x;
    }

    // The gradient of an edge's weight before dropout.
    DEVICE float dweight(int tile, const Edge &edge) const { return dropped(tile, edge, dweights(query, edge.key)); }

    // `x` begins at the query `first`.
    DEVICE void store_queries(T *x, int head, u32 first) const {
        auto row_at = [&](int i) { return x + query_at(segment.first_query - first + i, head); };
        store_tile(out, segment.query_count, head_dim, row_at);
    }

    DEVICE void load_keys(Tile<T> into, const T *x, int tile) const {
        const u32 *rows = a.keys + segment.first_key + tile * TILE;
        auto row_at = [&](int i) { return x + (rows[i] * a.kv_heads + kv_head) * head_dim; };
        load_tile(into, segment.key_count - tile * TILE, head_dim, padded, row_at);
    }

    // Loads a tile of keys, and computes their scores and, in the backward pass, their weights' gradients.
    DEVICE void score(int tile, bool with_values) const {
        load_keys(k, a.k, tile);
        if (with_values) load_keys(v, a.v, tile);
        __syncthreads();
        multiply<PLAIN, TRANSPOSED>(scores, q, k, TILE, padded, false);
        if (For == BACKWARD) multiply<PLAIN, TRANSPOSED>(dweights, dy, v, TILE, padded, false);
        __syncthreads();
    }

    DEVICE void find_edges(int tile, Edge (&edges)[THREAD_KEYS]) const {
        u32 cut_keys = segment.first_cut == NONE ? 0 : a.cuts[segment.first_cut + (1 + tile) * TILE + query];
        EACH(j, THREAD_KEYS) {
            Edge &edge = edges[j];
            edge.key = j * QUERY_THREADS + threadIdx.x % QUERY_THREADS;
            edge.is_cut = cut_keys >> edge.key & 1;
            int back = distance(tile, edge.key);
            bool is_seen = back >= 0 && back < int(a.window);
            bool is_removed = edge.is_cut && mode == RENORMALIZE;
            edge.score = is_seen && !is_removed ? a.score(scores(query, edge.key)) : -INFINITY;
        }
    }

    // The first sweep over the keys, which finds the sums that the query's softmax needs.
    DEVICE Weighting find_weighting() const {
        float highest = LOWEST;
        // The sums of p, and backward of p · dw; each is scaled by exp(-highest) until the end.
        ByCut mass, along;
        for (int tile = 0; tile <= last_tile; tile++) {
            score(tile, For == BACKWARD || (For == FORWARD && tile == last_tile));
            Edge edges[THREAD_KEYS];
            find_edges(tile, edges);
            float before = highest;
            EACH(j, THREAD_KEYS) highest = fmaxf(highest, edges[j].score);
            highest = over_lanes<QUERY_THREADS>(highest, Highest{});
            mass.scale(expf(before - highest));
            along.scale(expf(before - highest));
            EACH(j, THREAD_KEYS) {
                float term = expf(edges[j].score - highest);
                mass.add(edges[j], term);
                if (For == BACKWARD) along.add(edges[j], term * dweight(tile, edges[j]));
            }
        }
        mass.sum_over_threads();
        if (For == BACKWARD) along.sum_over_threads();

        // The rows after the segment's last query get no weight.
        Weighting weighting{};
        weighting.highest = highest;
        weighting.inverse_total = query < int(segment.query_count) ? 1 / (mass.cut + mass.other) : 0.f;
        mass.scale(weighting.inverse_total);
        along.scale(weighting.inverse_total);

        weighting.factor.other = 1;
        if (mode == MASS_MATCHED) {
            float spared = fminf(mass.cut, 0.5f);
            weighting.factor.cut = 1;
            weighting.factor.other = (1 - 2 * spared) / (1 - spared);
            if (spared < 0.5f) weighting.through_mass = -along.other / ((1 - spared) * (1 - spared));
        }
        weighting.mean = along.cut * weighting.factor.cut + along.other * weighting.factor.other;
        weighting.mean += mass.cut * weighting.through_mass;
        return weighting;
    }

    // The second sweep. `use` gets a tile's number and this thread's edges in it.
    template <class Use> DEVICE void for_each_tile(Use use) const {
        for (int tile = last_tile; tile >= 0; tile--) {
            if (tile != last_tile) score(tile, For != WEIGHTS);
            Edge edges[THREAD_KEYS];
            find_edges(tile, edges);
            use(tile, edges);
        }
    }

    // Once every thread has written its weights, `products` may read them; the next tile waits for it to finish.
    template <class Products> DEVICE void with_weights(Products products) const {
        __syncthreads();
        products();
        __syncthreads();
    }
};

// The arguments of attention's forward pass. A block takes one head of one segment.
template <class T> struct Attend {
    Attention<T> attention;
    T *out;
};
template <class T> DEVICE void attend(const Attend<T> &a) {
    u32 heads = a.attention.heads;
    u32 head = blockIdx.x % heads;
    Sweep<FORWARD, T> s(a.attention, blockIdx.x / heads, head / (heads / u32(a.attention.kv_heads)));
    s.begin_head(head);
    Weighting weighting = s.find_weighting();
    s.for_each_tile([&](int tile, const Edge *edges) {
        EACH(j, THREAD_KEYS)
            s.weights(s.query, edges[j].key) = round_to<T>(s.dropped(tile, edges[j], weighting.weight(edges[j])));
        s.with_weights([&] { multiply<PLAIN, PLAIN>(s.out, s.weights, s.v, s.padded, TILE, tile != s.last_tile); });
    });
    s.store_queries(a.out, head, 0);
}

// Reads attention weights. A block takes one head of the segment chosen[i]. Unless places[i · TILE + query] is NONE,
// that query's weights go to `out` from that offset, as [heads, the segment's keys].
template <class T> struct ReadWeights {
    Attention<T> attention;
    const u32 *chosen, *places;
    float *out;
};
template <class T> DEVICE void read_weights(const ReadWeights<T> &a) {
    u32 heads = a.attention.heads;
    u32 head = blockIdx.x % heads;
    Sweep<WEIGHTS, T> s(a.attention, a.chosen[blockIdx.x / heads], head / (heads / u32(a.attention.kv_heads)));
    s.load_queries(s.q, a.attention.q, head);
    Weighting weighting = s.find_weighting();
    u32 place = a.places[blockIdx.x / heads * TILE + s.query];
    s.for_each_tile([&](int tile, const Edge *edges) {
        EACH(j, THREAD_KEYS) {
            u32 key = tile * TILE + edges[j].key;
            if (place != NONE && key < s.segment.key_count)
                a.out[place + u64(head) * s.segment.key_count + key] = weighting.weight(edges[j]);
        }
    });
}

// Attention's backward pass for a wave of segments from `first_segment`. A block takes one key-value head in one segment,
// and each query head that shares it in turn. The outputs begin at the wave's first query and first key. Segments share
// keys, so `dk` and `dv` have a row of [kv_heads, padded] for each place in `keys`, and `sum_rows` adds them up.
template <class T> struct AttendBack {
    Attention<T> attention;
    const T *dy;
    T *dq;
    float *dk, *dv;
    u64 first_segment;
};
template <class T> DEVICE void attend_back(const AttendBack<T> &a) {
    u32 kv_heads = a.attention.kv_heads;
    u32 sharing = u32(a.attention.heads) / kv_heads;
    Sweep<BACKWARD, T> s(a.attention, a.first_segment + blockIdx.x / kv_heads, blockIdx.x % kv_heads);
    const Segment &first = a.attention.segments[a.first_segment];
    u32 first_place = s.segment.first_key - first.first_key;
    u32 first_head = s.kv_head * sharing;
    for (u32 head = first_head; head < first_head + sharing; head++) {
        s.begin_head(head);
        s.load_queries(s.dy, a.dy, head);
        Weighting weighting = s.find_weighting();
        s.for_each_tile([&](int tile, const Edge *edges) {
            EACH(j, THREAD_KEYS) {
                float dscore = weighting.dscore(edges[j], s.dweight(tile, edges[j]));
                s.weights(s.query, edges[j].key) = round_to<T>(s.dropped(tile, edges[j], weighting.weight(edges[j])));
                s.dscores(s.query, edges[j].key) = round_to<T>(dscore * a.attention.slope(edges[j].score));
            }
            u64 start = (u64(first_place + tile * TILE) * kv_heads + s.kv_head) * s.padded;
            Tile<float> dk{a.dk + start, int(kv_heads) * s.padded};
            Tile<float> dv{a.dv + start, int(kv_heads) * s.padded};
            s.with_weights([&] {
                multiply<PLAIN, PLAIN>(s.out, s.dscores, s.k, s.padded, TILE, tile != s.last_tile);
                multiply<TRANSPOSED, PLAIN>(dk, s.dscores, s.q, s.padded, TILE, head != first_head);
                multiply<TRANSPOSED, PLAIN>(dv, s.weights, s.dy, s.padded, TILE, head != first_head);
            });
        });
        s.store_queries(a.dq, head, first.first_query);
    }
}
