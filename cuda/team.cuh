// Neighbouring threads of one warp as a team: see Alone in kernels/feedback.h.
#pragma once

#include "memory.cuh"

#include "../kernels/feedback.h"

namespace {

struct WarpTeam {
    int size = 1, member = 0;  // a power of two, and this thread's place
    uint32_t mask = 0;
    int winner = 1 << 30;  // the trial that this thread's best came from

    WarpTeam() = default;
    DEVICE_FN explicit WarpTeam(int size) : size(size), member(int(threadIdx.x) & (size - 1)), mask(~0u >> (32 - size) << (threadIdx.x % 32 - member)) {}

    DEVICE_FN bool leads() const { return member == 0; }
    DEVICE_FN bool takes(int item) const { return (item & (size - 1)) == member; }
    DEVICE_FN void judged(int trial, bool better) { winner = better ? trial : winner; }
    DEVICE_FN void meet() const { __syncwarp(mask); }

    DEVICE_FN void agree(float& loss, float& first, float& second) {
        for (int apart = 1; apart < size; apart *= 2) {
            const float other_loss = __shfl_xor_sync(mask, loss, apart), other_first = __shfl_xor_sync(mask, first, apart);
            const float other_second = __shfl_xor_sync(mask, second, apart);
            const int other = __shfl_xor_sync(mask, winner, apart);
            if (other_loss < loss || (other_loss == loss && other < winner)) loss = other_loss, first = other_first, second = other_second, winner = other;
        }
    }
};

template <> struct TeamOf<Strided> {
    using Team = WarpTeam;
};

}  // namespace
