// Pack: between an octet format's octets and steps and a block's bytes.
#pragma once

#include "octet_formats.h"
#include "pack.h"

namespace {

template <class Layout, class Lane> struct Scales<Octets<Layout>, Lane> {
    Lane unit;
    Word<Lane> counts[kGroups<Layout>];
};

template <class Layout, class Bits> LANE_FN void put_octet(Layout, const Lattice* lattice, int o, Bits octet, Bits* words) {
    using Grid = typename Layout::Grid;
    if constexpr (Grid::width == 1) {
        LANE_UNROLL
        for (int i = 0; i < 8; ++i) put_bits(words, Layout::code_at(8 * o + i), Layout::code_bits, octet >> (4 * i));
    } else {
        LANE_UNROLL
        for (int first = 0; first < 8; first += Grid::width) {
            const Bits number = codeword_number<Grid>(*lattice, octet >> (4 * first));
            put_field(words, Layout::number_field((8 * o + first) / Grid::width), number);
        }
        Bits signs{};
        LANE_UNROLL
        for (int i = 0; i < Grid::sign_bits; ++i) signs |= (octet >> (4 * i + 3) & 1u) << i;
        put_bits(words, Layout::signs_at(o), Grid::sign_bits, signs);
    }
}

// Until `finish_codes`, each byte is a whole number below 243.
template <class Bits> LANE_FN void put_octet(Tq1, const Lattice*, int o, Bits octet, Bits* words) {
    LANE_UNROLL
    for (int i = 0; i < 8; ++i) {
        const int at = Tq1::byte_of(8 * o + i);
        words[at / 4] += (octet >> (4 * i) & 3u) * (81 / Tq1::power_of(8 * o + i)) << (8 * (at % 4));
    }
}

template <class Layout, class Bits> LANE_FN void finish_codes(Layout, Bits*) {}

template <class Bits> LANE_FN void finish_codes(Tq1, Bits* words) {
    for (int i = 0; i < (Tq1::bytes - 2) / 4; ++i) {
        Bits fractions{};
        for (int shift = 0; shift < 32; shift += 8) fractions |= ((words[i] >> shift & 0xffu) * 256u + 242u) / 243u << shift;
        words[i] = fractions;
    }
}

// `octet_at(o)` gives each of the block's octets.
template <class Layout, class Lane, class OctetAt, class Sink>
LANE_FN void store_octets(const Lattice* lattice, const Scales<Octets<Layout>, Lane>& scales, OctetAt octet_at, Sink& sink) {
    Word<Lane> words[Layout::bytes / 4 + 1] = {};
    LANE_ROLLED
    for (int o = 0; o < Layout::size / 8; ++o) put_octet(Layout{}, lattice, o, octet_at(o), +words);
    finish_codes(Layout{}, +words);
    for (int g = 0; g < kGroups<Layout>; ++g) put_bits(+words, Layout::count_at(g), Layout::Steps::bits, scales.counts[g]);
    if constexpr (Layout::Steps::has_unit) {
        for (int n = 0; n < 4; ++n) put_bits(+words, Layout::unit_at(n), 4, F16::narrow(scales.unit) >> (4 * n));
    }
    constexpr int whole = Layout::bytes / 4;
    for (int i = 0; i < whole; ++i) sink.put32(4 * i, words[i]);
    if (Layout::bytes % 4 == 2) sink.put16(4 * whole, words[whole]);
    if (Layout::bytes % 4 == 1) sink.put8(4 * whole, words[whole]);
}

// They lie within two bytes.
LANE_FN uint32_t bits_across(const uint8_t* bytes, int at, int count) {
    const uint32_t next = at % 8 + count > 8 ? bytes[at / 8 + 1] : 0;
    return (bytes[at / 8] | next << 8) >> (at % 8) & ((1u << count) - 1);
}

template <class Layout> LANE_FN uint32_t stored_octet(Layout, const Lattice* lattice, const uint8_t* block, int o) {
    using Grid = typename Layout::Grid;
    uint32_t octet = 0;
    if constexpr (Grid::width == 1) {
        for (int i = 0; i < 8; ++i) octet |= bits_across(block, Layout::code_at(8 * o + i), Layout::code_bits) << (4 * i);
    } else {
        for (int first = 0; first < 8; first += Grid::width) {
            const Field field = Layout::number_field((8 * o + first) / Grid::width);
            const uint32_t high = bits_across(block, field.high_at, field.high_bits);
            octet |= lattice->codewords[bits_across(block, field.low_at, field.low_bits) | high << field.low_bits] << (4 * first);
        }
        const uint32_t signs = bits_across(block, Layout::signs_at(o), Grid::sign_bits);
        // One sign is everyone's. Of seven, each also flips the eighth.
        for (int i = 0; i < Grid::sign_bits; ++i) {
            octet ^= (signs >> i & 1u) * (Grid::sign_bits == 1 ? kTopBits : 8u << (4 * i) | uint32_t(Grid::sign_bits == 7) << 31);
        }
    }
    return octet;
}

LANE_FN uint32_t stored_octet(Tq1, const Lattice*, const uint8_t* block, int o) {
    uint32_t octet = 0;
    for (int i = 0; i < 8; ++i) octet |= (block[Tq1::byte_of(8 * o + i)] * Tq1::power_of(8 * o + i) & 0xffu) * 3 >> 8 << (4 * i);
    return octet;
}

template <class Layout>
LANE_FN void decode_sixteen(Octets<Layout>, const Lattice* lattice, const uint8_t* __restrict__ block, int first, float* __restrict__ values) {
    using Steps = typename Layout::Steps;
    float step = Steps::factor(bits_across(block, Layout::count_at(first / Layout::group), Steps::bits));
    if constexpr (Steps::has_unit) {
        uint32_t unit = 0;
        for (int n = 0; n < 4; ++n) unit |= bits_across(block, Layout::unit_at(n), 4) << (4 * n);
        step *= F16::widen(unit);
    }
    for (int o = 0; o < 2; ++o) {
        const uint32_t octet = stored_octet(Layout{}, lattice, block, first / 8 + o);
        for (int i = 0; i < 8; ++i) values[8 * o + i] = step * Layout::Grid::level(octet >> (4 * i));
    }
}

}  // namespace
