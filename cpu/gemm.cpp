// Activations times packed weights, decoded in registers. Compiled once an instruction set.
// Here lanes are neighbouring values of one row, and sums are in an order that depends on the instruction set.
#include "vector_lane.h"

#include "../kernels/pack.h"
#include "kernels.h"

namespace {

using tensorroll::Product;

// Every half as a float: one load, where converting takes several vector operations for each block.
struct Halves {
    float values[1 << 16];
    Halves() {
        for (uint32_t bits = 0; bits < 1 << 16; ++bits) values[bits] = F16::widen(bits);
    }
    LANE_FN float operator()(const uint8_t* at) const { return values[at[0] | at[1] << 8]; }
};

template <class Call> LANE_FN Words by_lane(Call call) {
    uint32_t items[kLanes];
    LANE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) items[lane] = call(lane);
    Words words;
    memcpy(&words, items, sizeof words);
    return words;
}

LANE_FN Words widen_bytes(const uint8_t* at) {
#if TENSORROLL_LANES == 16
    return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)at));
#elif TENSORROLL_LANES == 8
    return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)at));
#else
    return by_lane([&](int lane) { return at[lane]; });
#endif
}

// Writes unit * count for every group, a group a lane.
template <class Format, bool Offsets> LANE_FN void scale_counts(const uint8_t* block, float unit, float* scales) {
    // The sixteen bytes that are read lie within the block, and hold the counts from byte `skip` on.
    constexpr int from = Format::counts_at + 16 <= Format::bytes ? Format::counts_at : Format::bytes - 16;
    constexpr int skip = Format::counts_at - from;
    uint64_t table[2];
    memcpy(table, block + from, sizeof table);
    LANE_UNROLL
    for (int first = 0; first < kGroups<Format>; first += kLanes) {
        const auto field = [&](int lane) {
            if constexpr (Offsets) return Format::offset_field((first + lane) % kGroups<Format>);
            else return Format::step_field((first + lane) % kGroups<Format>);
        };
        const auto part = [&](int Field::* at, int Field::* bits) {
            const Words bytes = table_byte(table[0], table[1], by_lane([&](int i) { return skip + field(i).*at / 8; }));
            return bytes >> by_lane([&](int i) { return field(i).*at % 8; }) &
                   by_lane([&](int i) { return (1 << field(i).*bits) - 1; });
        };
        const Words high = part(&Field::high_at, &Field::high_bits) << by_lane([&](int i) { return field(i).low_bits; });
        const Floats values = Format::Counts::level(part(&Field::low_at, &Field::low_bits) | high) * unit;
        memcpy(scales + first, &values, sizeof values);
    }
}

// The plane's part of the codes of kLanes values, from `first` on. Higher bits are left in unless `Masked`.
template <class Plane, bool Masked = true> LANE_FN Words plane_parts(const uint8_t* block, int first) {
    if constexpr (Plane::bits == 0) {
        return Words{};
    } else if constexpr (Plane::run == 1) {
        uint32_t bits;
        memcpy(&bits, block + Plane::at, sizeof bits);
        return (Words{} + bits) >> by_lane([&](int lane) { return first + lane; }) & 1u;
    } else {
        const Words parts = widen_bytes(block + Plane::at + Plane::byte_of(first)) >> Plane::shift_of(first);
        return Masked && Plane::shift_of(first) + Plane::bits < 8 ? parts & ((1u << Plane::bits) - 1) : parts;
    }
}

template <class Format> LANE_FN Floats weights_at(const uint8_t* block, int first, float step, float offset) {
    using Grid = typename Format::Grid;
    using Low = typename Format::Low;
#if TENSORROLL_LANES == 16
    if constexpr (Low::bits == 4 && Format::High::bits == 0) {
        const Floats levels = Grid::level(by_lane([](int lane) { return lane; }));
        const Floats table = Format::affine ? levels * step + offset : levels * step;
        return _mm512_permutexvar_ps((__m512i)plane_parts<Low, false>(block, first), table);
    }
#endif
    const Words codes = plane_parts<Low>(block, first) | plane_parts<typename Format::High>(block, first) << Low::bits;
    if constexpr (!Grid::even) return Grid::level(codes) * step;
    else return to_float(codes ^ Grid::flip) * step + (Format::affine ? offset : step * float(Grid::bottom));
}

// One row of weights against Batch rows of activations.
template <class Format, int Batch>
LANE_FN void dot_rows(const Product& product, const Halves& half, const uint8_t* block, const float* x, float* out) {
    constexpr int kChains = Batch == 1 ? 4 : 2;  // independent sums, to cover the latency of each addition
    Floats sums[Batch][kChains] = {};
    for (const float* end = x + product.k; x < end; x += Format::size, block += Format::bytes) {
        __builtin_prefetch(block + 2048);
        float steps[16] = {half(block + Format::step_at)}, offsets[16] = {};
        if constexpr (Format::affine) offsets[0] = half(block + Format::offset_at);
        if constexpr (kGroups<Format> > 1) {
            for (int at = 64; at < Format::bytes; at += 64) __builtin_prefetch(block + 2048 + at);
            scale_counts<Format, false>(block, steps[0], steps);
            if constexpr (Format::affine) scale_counts<Format, true>(block, -offsets[0], offsets);
            // Broadcasts from memory cost no shuffle, so the scales must stay there.
            asm("" : "+m"(steps), "+m"(offsets));
        }
        LANE_UNROLL
        for (int first = 0; first < Format::size; first += kLanes) {
            const int g = first / Format::group;
            const Floats weights = weights_at<Format>(block, first, steps[g], offsets[g]);
            LANE_UNROLL
            for (int row = 0; row < Batch; ++row) {
                Floats values;
                memcpy(&values, x + row * product.k + first, sizeof values);
                sums[row][first / kLanes % kChains] += weights * values;
            }
        }
    }
    for (int row = 0; row < Batch; ++row) {
        Floats sum = sums[row][0];
        for (int chain = 1; chain < kChains; ++chain) sum += sums[row][chain];
        float lanes[kLanes], total = 0;
        memcpy(lanes, &sum, sizeof sum);
        for (float lane : lanes) total += lane;
        out[row * product.n] = total;
    }
}

template <class Format> void multiply_blocks(const Product& product, const Halves& half) {
    constexpr int64_t kBand = 64;  // rows of weights that stay in the cache while the activations pass
    const int64_t row_bytes = product.k / Format::size * Format::bytes;
    for (int64_t band = 0; band < product.n; band += kBand) {
        for (int64_t i = 0; i < product.m;) {
            const bool four = product.m - i >= 4;
            for (int64_t j = band; j < band + kBand && j < product.n; ++j) {
                const uint8_t* blocks = product.blocks + j * row_bytes;
                const float* x = product.activations + i * product.k;
                if (four) dot_rows<Format, 4>(product, half, blocks, x, product.out + i * product.n + j);
                else dot_rows<Format, 1>(product, half, blocks, x, product.out + i * product.n + j);
            }
            i += four ? 4 : 1;
        }
    }
}

}  // namespace

bool tensorroll::OF_THIS_SET(multiply_)(const char* format, const Product& product) {
    static const Halves half;
#define TRY(Format) \
    if (!strcmp(format, #Format)) return multiply_blocks<Format>(product, half), true;
    TENSORROLL_GEMM_FORMATS(TRY)
    return false;
}
