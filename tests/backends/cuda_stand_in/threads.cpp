// Runs a grid, a block at a time. Each thread has a stack of its own, and runs until it must wait for others.
// Blocks take their threads first to last and last to first by turns, so that a missing barrier gives wrong bytes.
// This file is built without sanitizers, which cannot follow a change of stack.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

extern "C" {
struct {
    unsigned x, y;
} blockIdx, blockDim, threadIdx;
}

namespace {

constexpr unsigned kMostThreads = 128;
constexpr size_t kStackBytes = 1 << 20;

struct Thread {
    void* resume[5];
    bool started, ended, in_block_barrier;
    unsigned awaited;  // lanes of its warp
    uint32_t offered;
} threads[kMostThreads];

void* scheduler[5];
void* kernel;
const uint64_t* arguments;

[[noreturn]] void fail(const char* why) { fprintf(stderr, "stand-in: %s\n", why), abort(); }
[[noreturn]] __attribute__((noinline)) void jump(void** place) { __builtin_longjmp(place, 1); }

__attribute__((noinline)) void pause_thread() {
    if (!__builtin_setjmp(threads[threadIdx.x].resume)) jump(scheduler);
}

// Every argument is an integer or a pointer, and spare ones do no harm.
void serve() {
    for (;; pause_thread()) {
        const uint64_t* a = arguments;
        reinterpret_cast<void (*)(...)>(kernel)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
        threads[threadIdx.x].ended = true;
    }
}

__attribute__((noinline)) void enter(Thread& thread) {
    if (__builtin_setjmp(scheduler)) return;
    if (thread.started) jump(thread.resume);
    static ucontext_t context;
    thread.started = true;
    getcontext(&context);
    context.uc_stack = {mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0, kStackBytes};
    makecontext(&context, serve, 0);
    setcontext(&context);
}

void run_block(bool backwards) {
    for (Thread& thread : threads) thread.ended = false;
    for (unsigned left = blockDim.x; left;) {
        unsigned ran = 0, gathered = 0;
        for (unsigned turn = 0; turn < blockDim.x; ++turn) {
            Thread& thread = threads[threadIdx.x = backwards ? blockDim.x - 1 - turn : turn];
            if (!thread.ended && !thread.awaited && !thread.in_block_barrier) enter(thread), ++ran, left -= thread.ended;
            gathered += thread.in_block_barrier;
        }
        if (left && gathered == left) {
            for (Thread& thread : threads) thread.in_block_barrier = false;
        } else if (!ran) {
            fail("threads wait for others that never come");
        }
    }
}

}  // namespace

extern "C" {

void __syncthreads() { threads[threadIdx.x].in_block_barrier = true, pause_thread(); }

void __syncwarp(unsigned mask) {
    Thread* warp = threads + threadIdx.x / 32 * 32;
    if (!(mask >> threadIdx.x % 32 & 1)) fail("a thread is not in its own mask");
    if (!(mask & (mask - 1))) return;
    threads[threadIdx.x].awaited = mask;
    bool all = true;
    for (unsigned lane = 0; lane < 32; ++lane) all &= !(mask >> lane & 1) || warp[lane].awaited == mask;
    for (unsigned lane = 0; all && lane < 32; ++lane) warp[lane].awaited &= mask >> lane & 1 ? 0 : ~0u;
    pause_thread();
}

uint32_t stand_in_shuffle(unsigned mask, uint32_t own, unsigned lane) {
    if (!(mask >> lane & 1)) fail("a shuffle reads a thread outside its mask");
    threads[threadIdx.x].offered = own;
    __syncwarp(mask);
    const uint32_t taken = threads[threadIdx.x / 32 * 32 + lane].offered;
    __syncwarp(mask);
    return taken;
}

void stand_in_run_grid(void* function, unsigned width, unsigned height, unsigned count, const uint64_t* given) {
    static bool backwards;
    kernel = function, arguments = given, blockDim.x = count;
    for (blockIdx.y = 0; blockIdx.y < height; ++blockIdx.y) {
        for (blockIdx.x = 0; blockIdx.x < width; ++blockIdx.x) run_block(backwards = !backwards);
    }
}
}
