// The gated delta rule and its convolution. crates/engine/src/recurrence.rs has the equations, and defines the tours.
//
// The columns of a head's state do not depend on one another. Nor do its rows, once the errors are known. A *line* is
// one column or one row. A few lanes of a warp hold it in their registers and take it through a whole tour, so no kernel
// here needs shared memory or a barrier.
#pragma once
#include "common.cuh"

// Output row r is the sum of weights[taps[t]] · x[sources[t]] over the terms t from starts[r] to starts[r + 1].
template <class T> struct Convolve {
    const T *x;
    const float *weights;
    const u32 *starts, *sources, *taps;
    T *out;
    u64 count, width;
};
template <class T> DEVICE void convolve(const Convolve<T> &a) {
    auto add_product = [](float sum, float weight, float x) { return sum + weight * x; };
    for_each_pack(a.count, a.width, [&](auto size, u64 i) {
        u64 row = i / a.width, column = i % a.width;
        auto sum = zeros(size);
        UNROLL(4) for (u32 t = a.starts[row]; t < a.starts[row + 1]; t++) {
            auto weight = load(size, a.weights + a.taps[t] * a.width + column);
            sum = map(add_product, sum, weight, load(size, a.x + a.sources[t] * a.width + column));
        }
        store(a.out + i, sum);
    });
}

// The most numbers of a line that one lane holds.
constexpr int PER_LANE = 16;

// `Step` in recurrence.rs, with its flags as bits.
struct Step {
    u32 row, query, keep, flags;

    DEVICE bool is_cut() const { return flags & 1; }
    DEVICE bool resumes() const { return flags & 2; }
    DEVICE bool saves() const { return flags & 4; }
};

// What every kernel of the delta rule reads. Tour t has the steps from starts[t] to starts[t + 1].
struct Tours {
    const float *q, *k, *v, *log_decay, *beta;
    const Step *steps;
    const u32 *starts;
    u64 first_tour, tours, heads, key_heads, key_dim, value_dim;
    // The lanes that share a line: a power of two.
    u64 lanes;
    Real scale;
};

// One lane's numbers of a line, or of a vector that runs along it. `extra` forks and joins as the line does.
struct Part {
    float x[PER_LANE];
    float extra;

    // line ← decay · line + factor · other
    DEVICE void update(float decay, float factor, const Part &other) {
        EACH(i, PER_LANE) x[i] = decay * x[i] + factor * other.x[i];
    }
    DEVICE void take_from(Part &other) {
        update(1, 1, other);
        extra += other.extra;
        other = {};
    }
};

// The line that the running thread has a part of.
struct Line {
    const Tours &a;
    u32 length, lane;
    // The line's number in its state. Lines beyond `count` only fill up a warp, whose lanes all take the same steps.
    u32 number, count;
    u64 head, tour;

    DEVICE Line(const Tours &a, u64 count, u64 length) : a(a), length(length), count(count) {
        u64 per_warp = WARP / a.lanes;
        u64 padded = (count + per_warp - 1) / per_warp * per_warp;
        u64 line = thread_number() / a.lanes;
        lane = thread_number() % a.lanes;
        number = line % padded;
        head = line / padded % a.heads;
        tour = line / padded / a.heads;
    }

    DEVICE bool has_tour() const { return tour < a.tours; }

    // Calls `visit` with the index in its part, and the index along the line, of each number that this lane holds.
    template <class Visit> DEVICE void for_own(Visit visit) const {
        EACH(i, PER_LANE) {
            u32 along = lane + i * u32(a.lanes);
            if (along < length) visit(i, along);
        }
    }

    // This lane's part of a vector that runs along the line. A null vector is zero.
    DEVICE Part part_of(const float *vector) const {
        Part part = {};
        if (vector) for_own([&](int i, u32 along) { part.x[i] = vector[along]; });
        return part;
    }

    // This line's number of a vector that runs across the lines. A null vector is zero.
    DEVICE float entry_of(const float *vector) const { return vector && number < count ? vector[number] : 0; }

    DEVICE void set_entry(float *vector, float value) const {
        if (lane == 0 && number < count) vector[number] = value;
    }

    DEVICE float dot(const Part &left, const Part &right) const {
        float sum = 0;
        EACH(i, PER_LANE) sum += left.x[i] * right.x[i];
        for (int distance = int(a.lanes) / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
        return sum;
    }

    // This head's vector of some width in a row of a tensor, or null if the row is NONE.
    template <class Number> DEVICE Number *of_head(Number *tensor, u32 row, u64 width) const {
        return row == NONE ? nullptr : tensor + (row * a.heads + head) * width;
    }
    DEVICE const float *of_key_head(const float *tensor, u32 row) const {
        return row == NONE ? nullptr : tensor + (row * a.key_heads + head / (a.heads / a.key_heads)) * a.key_dim;
    }
    DEVICE float decay(Step step) const { return expf(*of_head(a.log_decay, step.row, 1)); }
    DEVICE float beta(Step step) const { return *of_head(a.beta, step.row, 1); }

    // Takes the tour's steps in order. `take` gets a step, its index among this launch's steps, and the line.
    template <class Take> DEVICE void sweep(Part current, Take take) const {
        Part saved = {};
        const u32 *starts = a.starts + a.first_tour;
        UNROLL(1) for (u32 at = starts[tour]; at < starts[tour + 1]; at++) {
            Step step = a.steps[at];
            if (step.resumes()) current = saved;
            take(step, at - starts[0], current);
            if (step.saves()) saved = current;
        }
    }

    // Takes the tour's steps in reverse, with a gradient that starts at zero and is summed at each fork.
    template <class Take> DEVICE void sweep_back(Take take) const {
        Part current = {}, saved = {};
        const u32 *starts = a.starts + a.first_tour;
        UNROLL(1) for (u32 at = starts[tour + 1]; at-- > starts[tour];) {
            Step step = a.steps[at];
            if (step.saves()) current.take_from(saved);
            take(step, at - starts[0], current);
            if (step.resumes()) saved.take_from(current);
        }
    }
};

// The forward pass, by columns. `from` has each tour's first state. Any of the four tensors may be null.
struct Recur {
    Tours tours;
    const float *from;
    float *outputs, *states, *errors;
};
DEVICE void recur(const Recur &r) {
    const Tours &a = r.tours;
    Line column(a, a.value_dim, a.key_dim);
    if (!column.has_tour()) return;
    u64 state_size = a.key_dim * a.value_dim;
    bool is_real = column.number < column.count;

    Part start = {};
    if (r.from && is_real) {
        const float *from = column.of_head(r.from, column.tour, state_size) + column.number;
        column.for_own([&](int i, u32 along) { start.x[i] = from[along * a.value_dim]; });
    }
    column.sweep(start, [&](Step step, u32 at, Part &state) {
        Part k = column.part_of(column.of_key_head(a.k, step.row));
        float decay = column.decay(step);
        float value = column.entry_of(column.of_head(a.v, step.is_cut() ? NONE : step.row, a.value_dim));
        float error = value - decay * column.dot(state, k);
        state.update(decay, column.beta(step) * error, k);

        if (r.errors) column.set_entry(column.of_head(r.errors, at, a.value_dim), error);
        if (r.outputs && step.query != NONE) {
            float output = a.scale.value * column.dot(state, column.part_of(column.of_key_head(a.q, step.query)));
            column.set_entry(column.of_head(r.outputs, step.query, a.value_dim), output);
        }
        if (r.states && step.keep != NONE && is_real) {
            float *kept = column.of_head(r.states, step.keep, state_size) + column.number;
            column.for_own([&](int i, u32 along) { kept[along * a.value_dim] = state.x[i]; });
        }
    });
}

// The backward sweep by columns. Its outputs have a vector for each step and head, and dβ is the sum of `beta_terms`.
struct RecurBackValues {
    Tours tours;
    const float *dy, *errors;
    float *dv, *beta_terms;
};
DEVICE void recur_back_values(const RecurBackValues &r) {
    const Tours &a = r.tours;
    Line column(a, a.value_dim, a.key_dim);
    if (!column.has_tour()) return;
    column.sweep_back([&](Step step, u32 at, Part &dstate) {
        float dy = a.scale.value * column.entry_of(column.of_head(r.dy, step.query, a.value_dim));
        dstate.update(1, dy, column.part_of(column.of_key_head(a.q, step.query)));
        Part k = column.part_of(column.of_key_head(a.k, step.row));
        float du = column.dot(dstate, k);
        float dv = column.beta(step) * du;
        float decay = column.decay(step);
        dstate.update(decay, -decay * dv, k);

        float error = column.entry_of(column.of_head(r.errors, at, a.value_dim));
        column.set_entry(column.of_head(r.dv, at, a.value_dim), dv);
        column.set_entry(column.of_head(r.beta_terms, at, a.value_dim), du * error);
    });
}

// The second forward sweep, by rows. It gives dq, and dk₂ as `dk_read`.
struct RecurBackQueries {
    Tours tours;
    const float *dy, *errors, *dv;
    float *dq, *dk_read;
};
DEVICE void recur_back_queries(const RecurBackQueries &r) {
    const Tours &a = r.tours;
    Line row(a, a.key_dim, a.value_dim);
    if (!row.has_tour()) return;
    row.sweep({}, [&](Step step, u32 at, Part &state) {
        float decay = row.decay(step);
        float dk_read = decay * row.dot(state, row.part_of(row.of_head(r.dv, at, a.value_dim)));
        float k = row.entry_of(row.of_key_head(a.k, step.row));
        state.update(decay, row.beta(step) * k, row.part_of(row.of_head(r.errors, at, a.value_dim)));
        float dq = a.scale.value * row.dot(state, row.part_of(row.of_head(r.dy, step.query, a.value_dim)));

        row.set_entry(row.of_head(r.dq, at, a.key_dim), dq);
        row.set_entry(row.of_head(r.dk_read, at, a.key_dim), dk_read);
    });
}

// The backward sweep by rows. It gives dk, and the gradient of log α is the sum of a step's `decay_terms`.
struct RecurBackKeys {
    Tours tours;
    const float *dy, *errors, *dv, *dq, *dk_read;
    float *dk, *decay_terms;
};
DEVICE void recur_back_keys(const RecurBackKeys &r) {
    const Tours &a = r.tours;
    Line row(a, a.key_dim, a.value_dim);
    if (!row.has_tour()) return;
    row.sweep_back([&](Step step, u32 at, Part &dstate) {
        float q = row.entry_of(row.of_key_head(a.q, step.query));
        float k = row.entry_of(row.of_key_head(a.k, step.row));
        dstate.update(1, a.scale.value * q, row.part_of(row.of_head(r.dy, step.query, a.value_dim)));
        float dk_written = row.beta(step) * row.dot(dstate, row.part_of(row.of_head(r.errors, at, a.value_dim)));
        float decay = row.decay(step);
        dstate.update(decay, -decay * k, row.part_of(row.of_head(r.dv, at, a.value_dim)));

        float dq = row.entry_of(row.of_head(r.dq, at, a.key_dim));
        float dk_read = row.entry_of(row.of_head(r.dk_read, at, a.key_dim));
        dstate.extra += q * dq - k * (dk_written + dk_read);
        row.set_entry(row.of_head(r.dk, at, a.key_dim), dk_written - dk_read);
        row.set_entry(row.of_head(r.decay_terms, at, a.key_dim), dstate.extra);
    });
}
