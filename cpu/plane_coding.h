// Writes and reads the layout of planes.h.
#pragma once

#include <type_traits>

#include "byte_lane.h"
#include "planes.h"

#include "../kernels/trellis.h"

namespace {

using namespace tensorroll;

constexpr int kSteps = 8, kStrands = 4, kBandLines = kSums, kBandsOfGroup = kGroup / kBandLines;

constexpr int line_of_byte(int byte) { return byte / 16 * 4 + byte % 4; }
constexpr int strand_of_byte(int byte) { return byte / 4 % 4; }

template <class Call> void with_digit_bits(int bits, Call call) {
    if (bits == 1) call(std::integral_constant<int, 1>());
    else if (bits == 2) call(std::integral_constant<int, 2>());
    else if (bits == 3) call(std::integral_constant<int, 3>());
    else if (bits == 4) call(std::integral_constant<int, 4>());
    else call(std::integral_constant<int, kMostDigitBits>());
}

// A bit for each step.
struct Subsets {
    Bytes odd, upper;  // `upper` picks between the even subsets, once an odd one is mirrored
};

// Where the vectors of a block lie.
class Block {
public:
    Block(const Planes& planes, Bytes phases, int64_t block)
        : step_(1 + planes.digit_bits),
          vectors_(reinterpret_cast<Bytes*>(planes.vectors) + block * planes.bands * step_),
          earlier_step_(block ? step_ : 1),
          earlier_(block ? vectors_ - planes.bands * step_ : reinterpret_cast<const Bytes*>(planes.histories)),
          phases_(phases + uint8_t(kSteps * block)),
          band_phase_(kBandLines * planes.length) {}

    VECTOR_FN Bytes* of(int64_t band) const { return vectors_ + band * step_; }

    VECTOR_FN Subsets subsets(int64_t band) const {
        // Only a band of four lines can start at another place in a run than the first band does.
        const Bytes phases = kBandLines % 8 ? phases_ + uint8_t(band * band_phase_) : phases_;
        const Bytes now = *of(band), before = phases == 0 ? Bytes{} : earlier_[band * earlier_step_];
        const auto delayed = [&](int steps) { return now << steps | before >> (8 - steps); };
        const Bytes odd = delayed(3);
        return {odd, now ^ delayed(2) ^ delayed(5) ^ odd};
    }

private:
    const int64_t step_;
    Bytes* const vectors_;
    const int64_t earlier_step_;
    const Bytes* const earlier_;
    const Bytes phases_;
    const int64_t band_phase_;
};

// Counted in values, from the start of its band.
inline int64_t strand_start(const Planes& planes, int byte) {
    return line_of_byte(byte) * planes.length + strand_of_byte(byte) * (planes.length / kStrands);
}

// The place in a run at which each strand of the first band starts.
inline Bytes phases_of(const Planes& planes) {
    Bytes phases{};
    for (int byte = 0; byte < int(sizeof phases); ++byte) phases[byte] = uint8_t(strand_start(planes, byte));
    return phases;
}

// Digits of 1, 2 or 4 bits fill their bytes, and a fifth bit has a vector to itself. Digits of 3 bits lie in nibbles,
// whose top bits hold the last two digits.
template <int Bits> VECTOR_FN void put_digit(Bytes* vectors, int step, Bytes digit) {
    if constexpr (Bits <= 2) {
        vectors[step * Bits / 8] |= digit << (step * Bits % 8);
    } else if (Bits == 3 && step >= 6) {
        for (int bit = 0; bit < 3; ++bit) vectors[bit] |= (digit >> bit & 1) << (step % 2 * 4 + 3);
    } else {
        vectors[step / 2] |= (digit & 15) << (step % 2 * 4);
        if constexpr (Bits == 5) vectors[4] |= digit >> 4 << step;
    }
}

// Without a fifth bit.
template <int Bits> VECTOR_FN Bytes digit_at(const Bytes* vectors, int step) {
    constexpr uint8_t kMask = Bits < 4 ? (1 << Bits) - 1 : 15;
    if constexpr (Bits <= 2) return loosely_down(vectors[step * Bits / 8], step * Bits % 8) & kMask;
    if (Bits > 3 || step < 6) return loosely_down(vectors[step / 2], step % 2 * 4) & kMask;
    const Bytes nibbles = loosely_down(vectors[0] & 0x88, 3) | loosely_down(vectors[1] & 0x88, 2) | loosely_down(vectors[2] & 0x88, 1);
    return loosely_down(nibbles, step % 2 * 4) & kMask;
}

// Gives the entries of a table of bytes, with the signs of their levels.
template <int Bits> class Decoder {
public:
    explicit Decoder(const int8_t (&table)[2][kMostRadix]) {
        for (int subset = 0; subset < 2; ++subset) {
            for (int half = 0; half < kHalves; ++half) tables_[subset][half] = in_every_quad(table[subset] + 16 * half);
        }
    }

    // Calls `take(step, bytes)` for each step.
    template <class Take> VECTOR_FN void decode(const Block& block, int64_t band, Take take) const {
        fetch_ahead(block.of(band));
        const Subsets subsets = block.subsets(band);
        Bytes digits[Bits];
        LANE_UNROLL
        for (int i = 0; i < Bits; ++i) digits[i] = block.of(band)[1 + i];
        LANE_UNROLL
        for (int step = 0; step < kSteps; ++step) {
            const Bytes digit = digit_at<Bits>(digits, step);
            const auto in_half = [&](int half) {
                return chosen(subsets.upper, step, shuffled(tables_[0][half], digit), shuffled(tables_[1][half], digit));
            };
            Bytes entries = in_half(0);
            if constexpr (kHalves == 2) entries = chosen(digits[4], step, entries, in_half(1));
            take(step, negated(subsets.odd, step, entries));
        }
    }

private:
    // The processor's own guesses stop at the end of each page.
    static VECTOR_FN void fetch_ahead(const Bytes* vectors) {
        constexpr uintptr_t kAhead = 4096, kLine = 64;
        LANE_UNROLL
        for (uintptr_t at = 0; at < (1 + Bits) * sizeof(Bytes); at += kLine) __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(vectors) + kAhead + at));
    }

    static constexpr int kHalves = Bits == 5 ? 2 : 1;
    Bytes tables_[2][kHalves];
};

// A fraction has at most 8 * kMostDigitBits bits. It is held as two halves, which leave room for a digit above them.
constexpr int kHalfBits = 4 * kMostDigitBits;
constexpr uint32_t kHalfMask = (1u << kHalfBits) - 1;

// The fractions of one block and band: that of byte 4 w + r is word w of vector r.
struct Fractions {
    Fours high[4] = {}, low[4] = {};

    VECTOR_FN void read(int byte, const uint8_t* run, int run_bytes, int field) {
        const int bits = run_bytes / 4 - kBranchWords, first_bit = kRunValues + field * bits;
        const int first_byte = first_bit / 8 < run_bytes - 8 ? first_bit / 8 : run_bytes - 8;
        const uint64_t fraction = loaded<uint64_t>(run + first_byte) >> (first_bit - 8 * first_byte) << (64 - bits);
        high[byte % 4][byte / 4] = uint32_t(fraction >> (64 - kHalfBits));
        low[byte % 4][byte / 4] = uint32_t(fraction >> (64 - 2 * kHalfBits));
    }

    VECTOR_FN Bytes next_digits(uint32_t radix) {
        Fours digits{};
        LANE_UNROLL
        for (int r = 0; r < 4; ++r) {
            low[r] = (low[r] & kHalfMask) * radix;
            high[r] = (high[r] & kHalfMask) * radix + (low[r] >> kHalfBits);
            digits |= high[r] >> kHalfBits << 8 * r;
        }
        return (Bytes)digits;
    }
};

template <int Bits> void transcode_band(const Levels& levels, const uint8_t* runs, const Planes& planes, Bytes phases, int64_t band) {
    constexpr int kBytes = sizeof(Bytes);
    const int run_bytes = levels.run_bytes;
    const uint32_t radix = uint32_t(levels.count / 4);
    const int64_t blocks = planes.blocks;
    int64_t first_fields[kBytes];
    for (int byte = 0; byte < kBytes; ++byte) {
        // A line that only pads the band repeats the first.
        const bool present = band * kBandLines + line_of_byte(byte) < planes.lines;
        const int64_t field = (band * kBandLines * planes.length + (present ? strand_start(planes, byte) : 0)) / kSteps;
        first_fields[byte] = field;
        planes.histories[band * kBytes + byte] = field % kFields ? runs[field / kFields * run_bytes + field % kFields - 1] : 0;
    }
    for (int64_t index = 0; index < blocks; ++index) {
        const Block block(planes, phases, index);
        Fractions fractions;
        uint8_t branches[kBytes];
        for (int byte = 0; byte < kBytes; ++byte) {
            const uint64_t field = first_fields[byte] + index;
            const uint8_t* run = runs + field / kFields * run_bytes;
            branches[byte] = run[field % kFields];
            fractions.read(byte, run, run_bytes, int(field % kFields));
        }
        *block.of(band) = loaded<Bytes>(branches);
        const Bytes odd = block.subsets(band).odd;
        Bytes digits[Bits] = {};
        LANE_UNROLL
        for (int step = 0; step < kSteps; ++step) {
            const Bytes digit = fractions.next_digits(radix);
            put_digit<Bits>(digits, step, chosen(odd, step, digit, uint8_t(radix - 1) - digit));
        }
        memcpy(block.of(band) + 1, digits, sizeof digits);
    }
}

void transcode(const Levels& levels, const uint8_t* runs, const Planes& planes) {
    const Bytes phases = phases_of(planes);
    with_digit_bits(planes.digit_bits, [&](auto bits) {
        for (int64_t band = 0; band < planes.bands; ++band) transcode_band<bits>(levels, runs, planes, phases, band);
    });
}

}  // namespace
