// Softmax over the vocabulary, and the losses on it. A block takes a row of f32 logits.
#pragma once
#include "common.cuh"

constexpr int ROW_THREADS = 512;

// Combines a value from each thread of the block, in a fixed order. Each use takes new shared memory, so that a fast
// warp cannot overwrite what a slow one has yet to read.
struct OverBlock {
    char *unused;

    template <class T, class Combine> DEVICE T operator()(T value, Combine combine) {
        T *by_warp = reinterpret_cast<T *>(unused);
        unused += ROW_THREADS / WARP * sizeof(T);
        value = over_lanes<WARP>(value, combine);
        if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = value;
        __syncthreads();
        value = by_warp[0];
        for (int warp = 1; warp < ROW_THREADS / WARP; warp++) value = combine(value, by_warp[warp]);
        return value;
    }
};

// Shares a row out among the block. `work` gets a pack's size and its first token.
template <class Work> DEVICE void for_each_token(u32 vocabulary, Work work) {
    in_packs(vocabulary, [&](auto size) {
        UNROLL(2) for (u32 i = threadIdx.x * size.count; i < vocabulary; i += ROW_THREADS * size.count) work(size, i);
    });
}

struct Softmax {
    float highest, log_total;
    // The first token that has the highest logit.
    u32 top;

    DEVICE float operator()(float logit) const { return logit - highest - log_total; }
};

DEVICE Softmax softmax_of(const float *logits, u32 vocabulary, OverBlock &over_block) {
    float highest = LOWEST;
    float total = 0;
    u32 top = 0;
    for_each_token(vocabulary, [&](auto size, u32 token) {
        auto pack = load(size, logits + token);
        float before = highest;
        EACH(j, decltype(size)::count) {
            if (pack.x[j] > highest) highest = pack.x[j], top = token + j;
        }
        total = total * expf(before - highest) + sum_of(map([&](float x) { return expf(x - highest); }, pack));
    });
    Softmax softmax;
    softmax.highest = over_block(highest, Highest{});
    softmax.log_total = logf(over_block(total * expf(highest - softmax.highest), Sum{}));
    softmax.top = over_block(highest == softmax.highest ? top : NONE, First{});
    return softmax;
}

struct LogSoftmax {
    const float *logits;
    float *logprobs;
    u32 *tops;
    u64 vocabulary;
};
DEVICE void log_softmax(const LogSoftmax &a) {
    SHARED_MEMORY(memory);
    OverBlock over_block{memory};
    u64 start = blockIdx.x * a.vocabulary;
    Softmax logprob = softmax_of(a.logits + start, a.vocabulary, over_block);
    for_each_token(a.vocabulary, [&](auto size, u32 token) {
        store(a.logprobs + start + token, map(logprob, load(size, a.logits + start + token)));
    });
    if (threadIdx.x == 0) a.tops[blockIdx.x] = logprob.top;
}

// Samples each row's token: the one at which the running sum of probabilities passes the row's uniform draw in `units`;
// the top one if rounding leaves the sum short; and NONE if the probabilities are not numbers.
struct Draw {
    const float *logits;
    const double *units;
    u32 *tokens;
    u64 vocabulary;
};
DEVICE void draw(const Draw &a) {
    SHARED_MEMORY(memory);
    double *masses = reinterpret_cast<double *>(memory);
    OverBlock over_block{memory + ROW_THREADS * sizeof(double)};
    const float *logits = a.logits + blockIdx.x * a.vocabulary;
    Softmax logprob = softmax_of(logits, a.vocabulary, over_block);

    // Each thread sums a run of tokens, and then one finds the run, and the token within it.
    u32 length = (a.vocabulary + ROW_THREADS - 1) / ROW_THREADS;
    auto end_of = [&](u32 run) { return First{}((run + 1) * length, a.vocabulary); };
    double mass = 0;
    for (u32 token = threadIdx.x * length; token < end_of(threadIdx.x); token++) mass += expf(logprob(logits[token]));
    masses[threadIdx.x] = mass;
    __syncthreads();
    if (threadIdx.x != 0) return;

    double left = a.units[blockIdx.x];
    u32 run = 0;
    while (run < ROW_THREADS - 1 && left >= masses[run]) left -= masses[run++];
    u32 token = run * length;
    for (; token < end_of(run); token++) {
        left -= expf(logprob(logits[token]));
        if (left < 0) break;
    }
    if (token >= end_of(run)) token = logprob.top;
    a.tokens[blockIdx.x] = fabsf(logprob.log_total) < INFINITY ? token : NONE;
}

// Each row's -log p(target), and its gradient: p, less 1 at the target.
struct CrossEntropy {
    const float *logits;
    const u32 *targets;
    float *losses, *dlogits;
    u32 *tops;
    u64 vocabulary;
};
DEVICE void cross_entropy(const CrossEntropy &a) {
    SHARED_MEMORY(memory);
    OverBlock over_block{memory};
    u64 start = blockIdx.x * a.vocabulary;
    u32 target = a.targets[blockIdx.x];
    Softmax logprob = softmax_of(a.logits + start, a.vocabulary, over_block);
    for_each_token(a.vocabulary, [&](auto size, u32 token) {
        auto pack = load(size, a.logits + start + token);
        EACH(j, decltype(size)::count) pack.x[j] = expf(logprob(pack.x[j])) - (token + j == target);
        store(a.dlogits + start + token, pack);
    });
    if (threadIdx.x == 0) {
        a.losses[blockIdx.x] = -logprob(a.logits[start + target]);
        a.tops[blockIdx.x] = logprob.top;
    }
}

// Each row's KL(p ‖ q), where p is the softmax of `target` and q that of `logits`, and its gradient q - p.
struct Divergence {
    const float *target, *logits;
    float *losses, *dlogits;
    u64 vocabulary;
};
DEVICE void divergence(const Divergence &a) {
    SHARED_MEMORY(memory);
    OverBlock over_block{memory};
    u64 start = blockIdx.x * a.vocabulary;
    Softmax target = softmax_of(a.target + start, a.vocabulary, over_block);
    Softmax own = softmax_of(a.logits + start, a.vocabulary, over_block);
    float loss = 0;
    for_each_token(a.vocabulary, [&](auto size, u32 token) {
        auto log_p = map(target, load(size, a.target + start + token));
        auto log_q = map(own, load(size, a.logits + start + token));
        loss += sum_of(map([](float log_p, float log_q) { return expf(log_p) * (log_p - log_q); }, log_p, log_q));
        auto gradient = [](float log_p, float log_q) { return expf(log_q) - expf(log_p); };
        store(a.dlogits + start + token, map(gradient, log_p, log_q));
    });
    loss = over_block(loss, Sum{});
    if (threadIdx.x == 0) a.losses[blockIdx.x] = loss;
}
