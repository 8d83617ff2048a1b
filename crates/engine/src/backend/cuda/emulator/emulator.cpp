// Runs one block of a kernel on the calling thread, with each of the block's threads as a coroutine.
//
// The schedule is the most uneven that CUDA allows. A thread runs until it must wait, and a warp reaches the block's
// next barrier before another warp moves: from the first in even blocks, and from the last in odd ones. So a missing
// barrier gives a wrong number.

// A fortified longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <ucontext.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "../kernels/kernels.cu"

namespace emulator {
namespace {

constexpr int BARRIERS = __COUNTER__;
constexpr size_t STACK_BYTES = 1 << 16;

struct Listing {
    unsigned threads;
    size_t argument_bytes;
    void (*body)(const void *);
};

std::map<std::string, Listing, std::less<>> &kernels() {
    static std::map<std::string, Listing, std::less<>> all;
    return all;
}

enum State { AT_EXCHANGE, AT_INSTRUCTION, AT_BARRIER, DONE };

struct Copy {
    void *to;
    const void *from;
};

struct Thread {
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    jmp_buf resume;
    State state;
    int barrier;
    // The values offered in a warp shuffle. The two slots alternate, since a lane may be one exchange ahead.
    uint32_t offers[2];
    unsigned exchanges;
    Instruction instruction;
    void *operands;
    std::vector<Copy> unfinished;
};

struct Block {
    std::vector<std::unique_ptr<Thread>> threads;
    jmp_buf scheduler;
    void (*body)(const void *);
    const void *arguments;
    int skipped_barrier;
    const char *fault;
};
thread_local Block block;

Thread &current() { return *block.threads[threadIdx.x]; }

// ucontext gives a thread its stack, but switches by way of a system call, which _longjmp does without.
void pause(State state) {
    current().state = state;
    if (!_setjmp(current().resume)) _longjmp(block.scheduler, 1);
}

void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(block.scheduler)) _longjmp(current().resume, 1);
}

// The body of a coroutine: it runs the kernel for one block after another.
void serve() {
    for (;;) {
        pause(DONE);
        block.body(block.arguments);
        require(current().unfinished.empty(), "a thread ends before its copies do");
    }
}

void add_thread() {
    threadIdx.x = block.threads.size();
    block.threads.push_back(std::make_unique<Thread>());
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = current().stack.get();
    context.uc_stack.ss_size = STACK_BYTES;
    context.uc_link = nullptr;
    makecontext(&context, serve, 0);
    if (!_setjmp(block.scheduler)) setcontext(&context);
}

unsigned in_turn(unsigned i, unsigned count) { return blockIdx.x % 2 ? count - 1 - i : i; }

// Whether some threads have all stopped at the same kind of place, and if it is a barrier, at the same one.
bool agree(unsigned first, unsigned count) {
    const Thread &leader = *block.threads[first];
    for (unsigned i = first; i < first + count; i++) {
        const Thread &thread = *block.threads[i];
        if (thread.state != leader.state) return false;
        if (thread.state == AT_BARRIER && thread.barrier != leader.barrier) return false;
        if (thread.state == AT_INSTRUCTION && thread.instruction != leader.instruction) return false;
    }
    return true;
}

// Runs a warp to the block's next barrier, or to its end.
void run_warp(unsigned first) {
    const Thread &leader = *block.threads[first];
    do {
        for (unsigned lane = 0; lane < WARP; lane++) resume(first + in_turn(lane, WARP));
        require(agree(first, WARP), "the lanes of a warp wait at different places");
        if (!block.fault && leader.state == AT_INSTRUCTION) {
            void *operands[WARP];
            for (unsigned lane = 0; lane < WARP; lane++) operands[lane] = block.threads[first + lane]->operands;
            leader.instruction(operands);
        }
    } while (!block.fault && (leader.state == AT_EXCHANGE || leader.state == AT_INSTRUCTION));
}

void run_block() {
    unsigned warps = blockDim.x / WARP;
    while (block.threads.size() < blockDim.x) add_thread();
    for (auto &thread : block.threads) thread->exchanges = 0;
    do {
        for (unsigned warp = 0; warp < warps; warp++) run_warp(in_turn(warp, warps) * WARP);
        require(agree(0, blockDim.x), "some threads wait at a barrier that others do not reach");
    } while (!block.fault && block.threads[0]->state == AT_BARRIER);
    // After a fault, threads may be halfway through the kernel.
    if (block.fault) block.threads.clear();
}

}  // namespace

Kernel::Kernel(const char *name, unsigned threads, size_t argument_bytes, void (*body)(const void *)) {
    kernels()[name] = {threads, argument_bytes, body};
}

void require(bool holds, const char *fault) {
    if (!holds && !block.fault) block.fault = fault;
}

void wait_for_block(int barrier) {
    current().barrier = barrier;
    if (barrier != block.skipped_barrier) pause(AT_BARRIER);
}

uint32_t exchange(uint32_t bits, int distance) {
    unsigned slot = current().exchanges++ % 2;
    current().offers[slot] = bits;
    pause(AT_EXCHANGE);
    return block.threads[threadIdx.x ^ distance]->offers[slot];
}

void as_a_warp(void *operands, Instruction instruction) {
    current().operands = operands;
    current().instruction = instruction;
    pause(AT_INSTRUCTION);
}

// `Call` in mod.rs has the same fields.
struct Call {
    const char *kernel;
    const void *arguments;
    size_t argument_bytes;
    char *shared;
    unsigned block, blocks, threads;
    int skipped_barrier;
};

// Runs one block of a kernel. Returns what went wrong, or null.
extern "C" const char *chainprobe_emulate_block(const Call *call) {
    auto found = kernels().find(call->kernel);
    if (found == kernels().end()) return "there is no such kernel";
    const Listing &kernel = found->second;
    if (call->threads != kernel.threads) return "the kernel is written for another number of threads";
    if (call->argument_bytes != kernel.argument_bytes) return "the kernel takes another number of arguments";

    place = {{0}, {call->block}, {call->threads}, {call->blocks}, call->shared};
    block.body = kernel.body;
    block.arguments = call->arguments;
    block.skipped_barrier = call->skipped_barrier;
    block.fault = nullptr;
    run_block();
    return block.fault;
}

extern "C" int chainprobe_emulated_barriers() { return BARRIERS; }

extern "C" const char *chainprobe_emulated_kernel(size_t number) {
    return number < kernels().size() ? std::next(kernels().begin(), number)->first.c_str() : nullptr;
}

}  // namespace emulator

void start_copy(void *to, const void *from) {
    emulator::require((uintptr_t(to) | uintptr_t(from)) % 16 == 0, "a copy is not aligned to 16 bytes");
    std::memset(to, 0xff, 16);
    emulator::current().unfinished.push_back({to, from});
}

void finish_copies() {
    for (auto [to, from] : emulator::current().unfinished) std::memcpy(to, from, 16);
    emulator::current().unfinished.clear();
}
