// Encoding and decoding one block.
#pragma once

#include "lattice.h"
#include "pack.h"

namespace {

template <class Values> struct BlockAt {
    Values values;
    template <int> LANE_FN Values group(int first) const { return values + first; }
};

// Rounds values to one group's step and offset.
template <class Format, class Lane> struct Rounder {
    static constexpr int width = 1;
    Lane step, offset, per_step;

    LANE_FN Rounder(Lane step, Lane offset) : step(step), offset(offset), per_step(inverse_or_zero(step)) {}

    // The `level` of the result is the decoded value itself.
    LANE_FN Rounded<Lane> operator()(Lane x) const {
        const Rounded<Lane> rounded = Format::Grid::round((Format::affine ? x - offset : x) * per_step);
        return {Format::affine ? rounded.level * step + offset : rounded.level * step, rounded.code};
    }
    LANE_FN void operator()(const Lane* x, const float*, Rounded<Lane>* rounded) const { *rounded = (*this)(*x); }
};

// Writes one block a lane to the sink and returns its weighted squared error. Only some formats have a lattice.
template <class Lane, class Format, class Block, class Weights, class Sink>
LANE_FN Lane encode_block(Format, const Lattice*, const Block& block, Weights w, Sink& sink) {
    const Scales<Format, Lane> scales = fit_scales<Format, Lane>(block, w);
    Codes<Format, Lane> codes;
    Lane loss{};
    for (int g = 0; g < kGroups<Format>; ++g) {
        const int first = g * Format::group;
        const auto x = block.template group<Format::group>(first);
        const Rounder<Format, Lane> round(scales.step(g), scales.offset(g));
        LANE_UNROLL
        for (int i = 0; i < Format::group; i += 4) {
            Word<Lane> four[4];
            Lane errors[4];
            LANE_UNROLL
            for (int j = 0; j < 4; ++j) {
                const Rounded<Lane> rounded = round(x[i + j]);
                const Lane miss = rounded.level - x[i + j];
                four[j] = rounded.code, errors[j] = miss * miss * w[first + i + j];
            }
            codes.put(first + i, four);
            loss += (errors[0] + errors[1]) + (errors[2] + errors[3]);
        }
    }
    store_scales(scales, sink);
    codes.store(sink);
    return loss;
}

// Decodes the sixteen values from `first` on, a multiple of 16: they always share their scales.
template <class Format>
LANE_FN void decode_sixteen(Format, const Lattice*, const uint8_t* __restrict__ block, int first, float* __restrict__ values) {
    using Low = typename Format::Low;
    const int g = first / Format::group;
    const float step = stored_step<Format>(block, g);
    float offset = 0;
    if constexpr (Format::affine) offset = stored_offset<Format>(block, g);
    for (int i = 0; i < 16; ++i) {
        const uint32_t high = stored_part<typename Format::High>(block, first, i);
        const float scaled = step * Format::Grid::level(stored_part<Low>(block, first, i) | high << Low::bits);
        values[i] = Format::affine ? scaled + offset : scaled;
    }
}

}  // namespace
