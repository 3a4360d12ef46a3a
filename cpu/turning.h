// Between rows of 32-bit items in memory and lanes, for the container's kernels: lane r holds row r of a band.
#pragma once

#include "tiles.h"

namespace {

// For bands that follow one another in memory. The processor does not foresee so many short streams.
constexpr bool kFetchAhead = true;

LANE_FN void fetch_next_band(const void* rows, int64_t count, int64_t at) {
    const uintptr_t next = uintptr_t(rows) + 4 * kLanes * (count + at);
    for (int line = 0; line < kLanes / 4; ++line) __builtin_prefetch(reinterpret_cast<const void*>(next + 64 * line), 0, 2);
}

// Lanes past the last row repeat it.
template <bool Ahead = false, class Lane> LANE_FN void to_lanes(const void* rows, int64_t stride, int64_t used, int64_t count, Lane* tile) {
    const Band<const uint8_t> band(static_cast<const uint8_t*>(rows), 4 * stride, 0, used);
#if TENSORROLL_LANES > 1
    for (int64_t at = 0; at + 4 <= count; at += 4) {
        if (Ahead) fetch_next_band(rows, count, at);
        Words quads[4], words[4];
        for (int r = 0; r < 4; ++r) quads[r] = load_quads(band.rows + r, 4 * at);
        transpose_quads(quads, words);
        for (int i = 0; i < 4; ++i) tile[at + i] = (Lane)words[i];
    }
#endif
    for (int64_t at = kLanes > 1 ? count & ~3 : 0; at < count; ++at) {
        for (int r = 0; r < kLanes; ++r) memcpy(reinterpret_cast<char*>(tile + at) + 4 * r, band.rows[r] + 4 * at, 4);
    }
}

// Lanes past the last row must repeat it.
template <bool Ahead = false, class Lane> LANE_FN void from_lanes(const Lane* tile, int64_t count, void* rows, int64_t stride, int64_t used) {
    const Band<uint8_t> band(static_cast<uint8_t*>(rows), 4 * stride, 0, used);
#if TENSORROLL_LANES > 1
    for (int64_t at = 0; at + 4 <= count; at += 4) {
        if (Ahead) fetch_next_band(rows, count, at);
        const Words words[4] = {(Words)tile[at], (Words)tile[at + 1], (Words)tile[at + 2], (Words)tile[at + 3]};
        BandSink{band, 4 * at}.put128(0, words);
    }
#endif
    for (int64_t at = kLanes > 1 ? count & ~3 : 0; at < count; ++at) {
        for (int r = 0; r < kLanes; ++r) memcpy(band.rows[r] + 4 * at, reinterpret_cast<const char*>(tile + at) + 4 * r, 4);
    }
}

}  // namespace
