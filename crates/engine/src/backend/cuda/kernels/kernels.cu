// The kernels by name. nvcc compiles this file for a GPU, and a C++ compiler compiles it for the emulator.
//
// Every sum is taken in a fixed order, without atomics, so a run repeats exactly.
#include "attention.cuh"
#include "elementwise.cuh"
#include "gradients.cuh"
#include "norm.cuh"
#include "one_pass.cuh"
#include "recurrence.cuh"
#include "rope.cuh"
#include "rows.cuh"
#include "vocabulary.cuh"

// The threads of a block, where a kernel has no number of its own.
constexpr int THREADS = 128;

#define KERNELS_IN(T, type)                                                \
    KERNEL(add_##type, THREADS, add, Add<T>)                               \
    KERNEL(add_bias_##type, THREADS, add_bias, AddBias<T>)                 \
    KERNEL(drop_out_##type, THREADS, drop_out, DropOut<T>)                 \
    KERNEL(clip_##type, THREADS, clip, Clip<T>)                            \
    KERNEL(activate_##type, THREADS, activate, Activate<T>)                \
    KERNEL(activate_back_##type, THREADS, activate_back, ActivateBack<T>)  \
    KERNEL(gather_##type, THREADS, gather, Gather<T>)                      \
    KERNEL(sum_rows_##type, THREADS, sum_rows, SumRows<T, T>)              \
    KERNEL(centre_##type, THREADS, centre, Centre<T>)                      \
    KERNEL(norm_##type, THREADS, norm<false>, Norm<T>)                     \
    KERNEL(norm_back_##type, THREADS, norm<true>, Norm<T>)                 \
    KERNEL(convolve_##type, THREADS, convolve, Convolve<T>)                \
    KERNEL(rope_##type, THREADS, rope, Rope<T>)                            \
    KERNEL(attend_##type, TILE_THREADS, attend, Attend<T>)                 \
    KERNEL(attend_back_##type, TILE_THREADS, attend_back, AttendBack<T>)   \
    KERNEL(read_weights_##type, TILE_THREADS, read_weights, ReadWeights<T>)

KERNELS_IN(float, f32)
KERNEL(widen_bf16, THREADS, convert, Convert<bf16, float>)
KERNEL(recur_f32, THREADS, recur, Recur)
KERNEL(recur_back_values_f32, THREADS, recur_back_values, RecurBackValues)
KERNEL(recur_back_queries_f32, THREADS, recur_back_queries, RecurBackQueries)
KERNEL(recur_back_keys_f32, THREADS, recur_back_keys, RecurBackKeys)
KERNEL(log_softmax_f32, ROW_THREADS, log_softmax, LogSoftmax)
KERNEL(draw_f32, ROW_THREADS, draw, Draw)
KERNEL(cross_entropy_f32, ROW_THREADS, cross_entropy, CrossEntropy)
KERNEL(divergence_f32, ROW_THREADS, divergence, Divergence)

#define ONE_PASS_KERNELS_IN(T, type)                                     \
    KERNEL(one_pass_16_##type, TILE_THREADS, one_pass<16>, OnePass<T>)   \
    KERNEL(one_pass_64_##type, TILE_THREADS, one_pass<64>, OnePass<T>)   \
    KERNEL(one_pass_128_##type, TILE_THREADS, one_pass<128>, OnePass<T>) \
    KERNEL(one_pass_256_##type, TILE_THREADS, one_pass<256>, OnePass<T>) \
    KERNEL(join_spans_##type, THREADS, join_spans, JoinSpans<T>)

#define GRADIENT_KERNELS(width, T, type)                                                              \
    KERNEL(query_gradients_##width##_##type, TILE_THREADS, query_gradients<width>, QueryGradients<T>) \
    KERNEL(key_gradients_##width##_##type, TILE_THREADS, key_gradients<width>, KeyGradients<T>)

#if HAS_BF16
KERNELS_IN(bf16, bf16)
ONE_PASS_KERNELS_IN(float, f32)
ONE_PASS_KERNELS_IN(bf16, bf16)
GRADIENT_KERNELS(16, float, f32)
GRADIENT_KERNELS(64, float, f32)
GRADIENT_KERNELS(128, float, f32)
GRADIENT_KERNELS(16, bf16, bf16)
GRADIENT_KERNELS(64, bf16, bf16)
GRADIENT_KERNELS(128, bf16, bf16)
GRADIENT_KERNELS(256, bf16, bf16)
KERNEL(round_f32, THREADS, convert, Convert<float, bf16>)
KERNEL(split_f32, THREADS, split, Split)
KERNEL(sum_rows_and_round_f32, THREADS, sum_rows, SumRows<float, bf16>)
#endif
