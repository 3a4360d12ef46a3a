// Runs shares of a job on the OpenMP threads that torch has loaded. A pool of our own would compete with those for the cores.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <exception>
#include <mutex>

namespace tensorroll {

// Calls `work(share)` once for each share. In a process without OpenMP, the calling thread does them all.
template <class Work> void share_out(int shares, int threads, Work work) {
    using Parallel = void(void (*)(void*), void*, unsigned, unsigned);
    std::atomic<int> next{0};
    std::exception_ptr failure;
    std::mutex failing;
    auto take_shares = [&] {
        try {
            for (int share = next++; share < shares; share = next++) work(share);
        } catch (...) {
            const std::lock_guard<std::mutex> lock(failing);
            failure = std::current_exception();
        }
    };
    static Parallel* const parallel = reinterpret_cast<Parallel*>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    // The team keeps its size even for fewer shares, since OpenMP ends the threads that a smaller team leaves out.
    if (parallel && shares > 1 && threads > 1) parallel([](void* job) { (*static_cast<decltype(take_shares)*>(job))(); }, &take_shares, threads, 0);
    else take_shares();
    if (failure) std::rethrow_exception(failure);
}

}  // namespace tensorroll
