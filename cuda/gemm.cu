// out[m][n] = x[m][k] times the transpose of weights[n][k], with the weights decoded in registers.
//
// Sixteen threads share kRows rows of weights and take a tile of 512 values at a time, 32 values each, so k must
// be whole tiles: the inner loop has no bounds to check. At batch 1 it is limited by reading the weights once.
// x comes as [m][tiles][8][16 threads][4], which makes each of the threads' reads one contiguous run.
#include "memory.cuh"

namespace {

constexpr int kTile = 512, kTeam = 16, kRun = kTile / kTeam, kRows = 2;

// The plane's part of four codes from `first` on, one a byte.
template <class Format, class Plane> DEVICE_FN uint32_t plane_quad(const uint8_t* block, int first) {
    if constexpr (Plane::bits == 0) {
        return 0;
    } else if constexpr (Plane::run == 1) {
        return (block[Plane::at + first / 8] >> first % 8 & 15u) * 0x00204081u & 0x01010101u;
    } else {
        const uint8_t* at = block + Plane::at + Plane::byte_of(first);
        const auto* halves = reinterpret_cast<const uint16_t*>(at);
        uint32_t word;
        if constexpr (Format::bytes % 16 == 0) word = reinterpret_cast<const Quad*>(at - first % 16)->words[first / 4 % 4];
        else if constexpr (Format::bytes % 4 == 0) word = *reinterpret_cast<const uint32_t*>(at);
        else word = halves[0] | uint32_t(halves[1]) << 16;
        return word >> Plane::shift_of(first) & 0x01010101u * ((1u << Plane::bits) - 1);
    }
}

// Adds to each of the sums the product of its activations with run number `run` of a row.
template <class Format, int Batch>
DEVICE_FN void dot_run(const uint8_t* row, uint32_t run, const Registers<kRun>* x, float* sums) {
    using Low = typename Format::Low;
    constexpr uint32_t runs = Format::size / kRun;
    const uint8_t* block = row + size_t(run / runs) * Format::bytes;
    LANE_UNROLL
    for (int start = 0; start < kRun; start += Format::group) {
        const int first = int(run % runs) * kRun + start;
        float dots[Batch] = {}, totals[Batch] = {};
        LANE_UNROLL
        for (int i = 0; i < Format::group; i += 4) {
            const uint32_t quad = plane_quad<Format, Low>(block, first + i) |
                                  plane_quad<Format, typename Format::High>(block, first + i) << Low::bits % 8;
            LANE_UNROLL
            for (int j = 0; j < 4; ++j) {
                const float level = Format::Grid::level(quad >> 8 * j & 0xffu);
                LANE_UNROLL
                for (int b = 0; b < Batch; ++b) {
                    dots[b] = fmaf(level, x[b][start + i + j], dots[b]), totals[b] += x[b][start + i + j];
                }
            }
        }
        const int g = first / Format::group;
        LANE_UNROLL
        for (int b = 0; b < Batch; ++b) {
            sums[b] = fmaf(stored_step<Format>(block, g), dots[b], sums[b]);
            if constexpr (Format::affine) sums[b] = fmaf(stored_offset<Format>(block, g), totals[b], sums[b]);
        }
    }
}

// Rows past the end repeat the last one, so that every thread of a warp reaches the shuffles.
template <class Format, int Batch>
DEVICE_FN void multiply_packed(const Quad* __restrict__ x, const uint8_t* __restrict__ weights, float* out, int64_t m,
                               int64_t n, int64_t k) {
    const int64_t first_i = int64_t(blockIdx.y) * Batch, first_j = thread_index() / kTeam * kRows;
    const int64_t row_bytes = k / Format::size * Format::bytes;
    const uint32_t member = threadIdx.x % kTeam, tiles = uint32_t(k / kTile);
    float sums[kRows][Batch] = {};
#pragma unroll(Batch == 1 ? 2 : 1)
    for (uint32_t tile = 0; tile < tiles; ++tile) {
        Registers<kRun> values[Batch];
        LANE_UNROLL
        for (int b = 0; b < Batch; ++b) {
            const Quad* own = x + ((first_i + b < m ? first_i + b : m - 1) * tiles + tile) * (kTile / 4) + member;
            LANE_UNROLL
            for (int i = 0; i < kRun; i += 4) {
                const Quad quad = own[i / 4 * kTeam];
                LANE_UNROLL
                for (int j = 0; j < 4; ++j) values[b].values[i + j] = from_bits(quad.words[j]);
            }
        }
        LANE_UNROLL
        for (int r = 0; r < kRows; ++r) {
            const uint8_t* row = weights + (first_j + r < n ? first_j + r : n - 1) * row_bytes;
            dot_run<Format, Batch>(row, tile * kTeam + member, values, sums[r]);
        }
    }
    LANE_UNROLL
    for (int r = 0; r < kRows; ++r) {
        LANE_UNROLL
        for (int b = 0; b < Batch; ++b) {
            float sum = sums[r][b];
            LANE_UNROLL
            for (int apart = kTeam / 2; apart; apart /= 2) sum += __shfl_down_sync(~0u, sum, apart, kTeam);
            if (member == 0 && first_i + b < m && first_j + r < n) out[(first_i + b) * n + first_j + r] = sum;
        }
    }
}

}  // namespace

// blockIdx.y is a row of x.
KERNEL multiply_one(const Quad* x, const uint8_t* weights, float* out, int64_t m, int64_t n, int64_t k) {
    multiply_packed<FORMAT, 1>(x, weights, out, m, n, k);
}

// blockIdx.y is four rows of x.
KERNEL multiply_four(const Quad* x, const uint8_t* weights, float* out, int64_t m, int64_t n, int64_t k) {
    multiply_packed<FORMAT, 4>(x, weights, out, m, n, k);
}
