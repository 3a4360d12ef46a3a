// Pack: between a block's codes and scales and its bytes.
// A sink takes little-endian words at byte offsets: put8(at, word), put16(at, word), put32(at, word), put128(at, words).
#pragma once

#include "fit_scales.h"

namespace {

template <class Plane, int Size, class Lane> struct PlaneWords {
    static constexpr int count = Size * Plane::bits / 32;
    Word<Lane> words[count] = {};

    // `quad` holds the codes of values first ... first + 3, one a byte.
    LANE_FN void put(int first, Word<Lane> quad) {
        quad &= 0x01010101u * ((1u << Plane::bits) - 1);
        if constexpr (Plane::run == 1) {
            words[first / 32] |= ((quad | quad >> 7 | quad >> 14 | quad >> 21) & 15u) << (first % 32);
        } else {
            words[Plane::byte_of(first) / 4] |= quad << Plane::shift_of(first);
        }
    }

    template <class Sink> LANE_FN void store(Sink& sink) const {
        if constexpr (count == 1) {
            sink.put32(Plane::at, words[0]);
        } else {
            LANE_UNROLL
            for (int i = 0; i < count; i += 4) sink.put128(Plane::at + 4 * i, words + i);
        }
    }
};

template <int Size, class Lane> struct PlaneWords<NoPlane, Size, Lane> {
    LANE_FN void put(int, Word<Lane>) {}
    template <class Sink> LANE_FN void store(Sink&) const {}
};

template <class Format, class Lane> struct Codes {
    PlaneWords<typename Format::Low, Format::size, Lane> low;
    PlaneWords<typename Format::High, Format::size, Lane> high;

    template <class Four> LANE_FN void put(int first, Four four) {
        const Word<Lane> quad = (four[0] | four[1] << 8) | (four[2] << 16 | four[3] << 24);
        low.put(first, quad);
        high.put(first, quad >> Format::Low::bits);
    }

    template <class Sink> LANE_FN void store(Sink& sink) const { low.store(sink), high.store(sink); }
};

template <class Bits> LANE_FN void put_bits(Bits* words, int at, int count, Bits code) {
    code &= (1u << count) - 1;
    words[at / 32] |= code << (at % 32);
    if (at % 32 + count > 32) words[at / 32 + 1] |= code >> (32 - at % 32);
}

template <class Bits> LANE_FN void put_field(Bits* words, Field field, Bits code) {
    put_bits(words, field.low_at, field.low_bits, code);
    if (field.high_bits) put_bits(words, field.high_at, field.high_bits, code >> field.low_bits);
}

template <class Format, class Lane, class Sink>
LANE_FN void store_scales(const Scales<Format, Lane>& scales, Sink& sink) {
    constexpr bool counted = kGroups<Format> > 1;
    sink.put16(Format::step_at, F16::narrow(scales.units.step));
    if constexpr (Format::affine) {
        sink.put16(Format::offset_at, F16::narrow(counted ? 0.0f - scales.units.offset : scales.units.offset));
    }
    if constexpr (counted) {
        using Stored = typename Format::Counts;
        Word<Lane> words[4] = {};
        LANE_UNROLL
        for (int g = 0; g < kGroups<Format>; ++g) {
            put_field(words, Format::step_field(g), Stored::round(scales.counts[g].step).code);
            if constexpr (Format::affine) {
                put_field(words, Format::offset_field(g), Stored::round(scales.counts[g].offset).code);
            }
        }
        LANE_UNROLL
        for (int at = 0; at < Format::count_bytes; at += 4) {
            if (at + 4 <= Format::count_bytes) sink.put32(Format::counts_at + at, words[at / 4]);
            else sink.put16(Format::counts_at + at, words[at / 4]);
        }
    }
}

LANE_FN uint32_t bits_at(const uint8_t* bytes, int at, int count) {
    return uint32_t(bytes[at / 8] >> (at % 8)) & ((1u << count) - 1);
}

LANE_FN uint32_t field_at(const uint8_t* bytes, Field field) {
    return bits_at(bytes, field.low_at, field.low_bits) |
           bits_at(bytes, field.high_at, field.high_bits) << field.low_bits;
}

LANE_FN float half_at(const uint8_t* bytes) { return F16::widen(uint32_t(bytes[0] | bytes[1] << 8)); }

template <class Format> LANE_FN float stored_step(const uint8_t* block, int g) {
    const float unit = half_at(block + Format::step_at);
    if constexpr (kGroups<Format> == 1) return unit;
    else return unit * Format::Counts::level(field_at(block + Format::counts_at, Format::step_field(g)));
}

template <class Format> LANE_FN float stored_offset(const uint8_t* block, int g) {
    const float unit = half_at(block + Format::offset_at);
    if constexpr (kGroups<Format> == 1) return unit;
    else return -unit * Format::Counts::level(field_at(block + Format::counts_at, Format::offset_field(g)));
}

// The plane's part of the code of value first + i, where `first` is a multiple of 16 and i is below 16.
template <class Plane> LANE_FN uint32_t stored_part(const uint8_t* block, int first, int i) {
    if constexpr (Plane::bits == 0) {
        return 0;
    } else if constexpr (Plane::run == 1) {
        const uint8_t* bytes = block + Plane::at + first / 8;
        return uint32_t(bytes[0] | bytes[1] << 8) >> i & 1u;
    } else {
        const uint32_t byte = block[Plane::at + Plane::byte_of(first) + i];
        return byte >> Plane::shift_of(first) & ((1u << Plane::bits) - 1);
    }
}

}  // namespace
