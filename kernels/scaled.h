// The formats of compressed-tensors: value = scale * level, with a 16-bit scale for each group of a row.
// A lane owns a whole row. A group is stored as its codes, lowest bits first, and then its scale.
//
// Groups can be as long as the row, so their state is in the row's arrays and not in registers. The loss and the
// feedback are those of feedback.h; without a factor's panels, the pivots are only each column's importance.
#pragma once

#include "feedback.h"

namespace {

// The finite values of float8_e4m3fn.
struct E4M3 {
    static constexpr float lowest = -448, highest = 448;

    // Adding 2^20 times the leading bit drops all but four bits.
    template <class Lane> static LANE_FN Rounded<Lane> round(Lane x) {
        const Lane size = lesser(magnitude(x), splat<Lane>(highest));
        const Lane shifter = greater(from_bits(bits_of(size) & 0x7f800000u), splat<Lane>(0x1p-6f)) * 0x1p20f;
        const Lane level = (size + shifter) - shifter;
        const Word<Lane> code = level < 0x1p-6f ? low_bits(level * 512.0f) & 7u : (bits_of(level) >> 20) - (120u << 3);
        const Word<Lane> sign = bits_of(x) & 0x80000000u;
        return {from_bits(bits_of(level) | sign), code | sign >> 24};
    }
};

// A trial puts the group's extreme at `least` ... `most` times the end of the grid. Longer groups gain by clipping more.
struct ScaledInt4 {
    using Grid = Integers<-8, 7, 4>;
    static constexpr int bits = 4, trials = 32;
    static constexpr bool affine = false, signed_scale = true;
    static constexpr float least = 0.9f, most = 1.4f, most_of_long = 2.2f;
};

struct ScaledInt8 {
    using Grid = Integers<-128, 127, 8>;
    static constexpr int bits = 8, trials = 32;
    static constexpr bool affine = false, signed_scale = true;
    static constexpr float least = 0.94f, most = 1.01f, most_of_long = 1.08f;
};

struct ScaledFp8 {
    using Grid = E4M3;
    static constexpr int bits = 8, trials = 8;
    static constexpr bool affine = false, signed_scale = false;
    static constexpr float least = 0.5f, most = 1.0f, most_of_long = 1.0f;
};

// Bare float8_e4m3fn values, which a runtime widens as it loads them: the scale is 1, and is not stored.
struct BareFp8 : ScaledFp8 {
    static constexpr int trials = 0;
};

// With feedback, a trial costs the square of the group's length; past this, only a few get it.
constexpr int kLongGroup = 128;

template <class Lane, template <class> class Items = Pointer> struct ScaledRow {
    Items<Lane> values;       // by column
    Items<Lane> carried;      // by position: its value plus the errors of the groups before its own
    Items<Lane> errors;       // by position
    Items<Word<Lane>> codes;  // by column
};

template <class Lane> struct Unrounded {
    LANE_FN Rounded<Lane> operator()(Lane x) const { return {x, Word<Lane>{}}; }
};

// Rounds the positions [start, end) and returns their loss.
template <bool Fed, class Lane, class Row, class Round>
LANE_FN Lane round_panels(const Row& row, const Factor& factor, int start, int end, const Round& round) {
    Lane loss{};
    LANE_ROLLED
    for (int first = start; first < end; first += kPanel) {
        Lane targets[kPanel];
        LANE_UNROLL
        for (int j = 0; j < kPanel; ++j) targets[j] = row.carried[first + j];
        for (int i = start; Fed && i < first; ++i) {
            const Lane error = row.errors[i];
            LANE_UNROLL
            for (int j = 0; j < kPanel; ++j) targets[j] += error * factor.panel_row(i, first)[j];
        }
        LANE_UNROLL
        for (int j = 0; j < kPanel; ++j) {
            const int i = first + j, column = factor.order[i];
            const Rounded<Lane> rounded = round(targets[j]);
            const Lane residual = targets[j] - rounded.level, error = row.values[column] - rounded.level;
            loss += residual * residual * factor.pivots[i];
            row.errors[i] = error, row.codes[column] = rounded.code;
            LANE_UNROLL
            for (int k = j + 1; Fed && k < kPanel; ++k) targets[k] += error * factor.panel_row(i, first)[k];
        }
    }
    return loss;
}

template <class Lane, class Row, class Round>
LANE_FN Lane round_span(bool fed, const Row& row, const Factor& factor, int start, int end, const Round& round) {
    return fed ? round_panels<true, Lane>(row, factor, start, end, round) : round_panels<false, Lane>(row, factor, start, end, round);
}

template <class Lane> LANE_FN Lane nearest_scale(Lane x, bool half) { return half ? storable(x) : BF16::widen(BF16::narrow(x)); }

// Returns the group's scale, with its codes and errors left in the row, and adds its loss.
template <class Format, class Lane, class Row>
LANE_FN Lane search_scale(const Row& row, const Factor& factor, int start, int end, bool half, Lane& total) {
    using Grid = typename Format::Grid;
    const bool fed = factor.panels, is_long = end - start > kLongGroup;
    if (fed) round_panels<true, Lane>(row, factor, start, end, Unrounded<Lane>{});
    Lane extreme{};
    for (int i = start; i < end; ++i) {
        const Lane ideal = fed ? row.values[factor.order[i]] - row.errors[i] : row.carried[i];
        extreme = magnitude(ideal) > magnitude(extreme) ? ideal : extreme;
    }
    if (!Format::signed_scale) extreme = -magnitude(extreme);

    const int wide = fed ? Format::trials : Format::trials / 2, last = wide + (is_long ? 3 : wide / 3);
    const float span = (is_long ? Format::most_of_long : Format::most) - Format::least;
    Lane best = nearest_scale(extreme * (1.0f / Grid::lowest), half), best_loss = splat<Lane>(3e38f), loss{};
    Square point;
    // The first trial clips nothing; the last repeats the winner, to leave its codes in the row.
    LANE_ROLLED
    for (int i = 0; i <= last; ++i, point.advance()) {
        Lane trial = best;
        if (i > 0 && i < wide) {
            const float end_of_grid = Format::signed_scale && point.v > 0.8f ? Grid::highest : Grid::lowest;
            trial = extreme * (1.0f / (end_of_grid * (Format::least + span * point.u)));
        } else if (i >= wide && i < last) {
            // Feedback spreads the values, so a scale that was found without it is on the small side.
            const float move = fed && is_long ? 0.3f * float(i - wide) : 0.5f * (2 * point.u - 1);
            trial = best * (1.0f + move / float(1 << Format::bits));
        }
        const Rounder<Format, Lane> round(trial = nearest_scale(trial, half), Lane{});
        if (fed && is_long && i == wide) best_loss = splat<Lane>(3e38f);
        loss = round_span<Lane>(fed && (!is_long || i >= wide), row, factor, start, end, round);
        const auto better = loss < best_loss;
        best_loss = better ? loss : best_loss, best = better ? trial : best;
    }
    total += loss;
    return best;
}

// Writes one row a lane to the sink, and returns its loss. The factor's order keeps each group together.
template <class Format, class Lane, class Row, class Sink>
LANE_FN Lane encode_scaled_row(const Row& row, const Factor& factor, int group, bool half, Sink& sink) {
    constexpr int per_word = 16 / Format::bits;
    const int code_bytes = group * Format::bits / 8;
    Lane loss{};
    for (int start = 0; start < factor.columns; start += group) {
        for (int i = start; i < start + group; ++i) row.errors[i] = row.values[factor.order[i]];
        for (int at = start; factor.panels && at < start + group; at += kPanel) carry_errors<Lane>(row.errors, factor, 0, start, at);
        for (int i = start; i < start + group; ++i) row.carried[i] = row.errors[i];
        Lane scale = splat<Lane>(1);
        if (Format::trials) scale = search_scale<Format>(row, factor, start, start + group, half, loss);
        else loss += round_span<Lane>(factor.panels, row, factor, start, start + group, Rounder<Format, Lane>(scale, Lane{}));

        const int block = factor.order[start] / group, at = block * (code_bytes + (Format::trials ? 2 : 0));
        for (int i = 0; i < group; i += per_word) {
            Word<Lane> word{};
            LANE_UNROLL
            for (int j = 0; j < per_word; ++j) word |= row.codes[block * group + i + j] << (j * Format::bits);
            sink.put16(at + i * Format::bits / 8, word);
        }
        if (Format::trials) sink.put16(at + code_bytes, half ? F16::narrow(scale) : BF16::narrow(scale));
    }
    return loss;
}

// `levels` is 0 for INT4, 1 for INT8, 2 for FP8 and 3 for bare FP8.
template <class Lane, class Row, class Sink>
LANE_FN Lane encode_scaled(int levels, const Row& row, const Factor& factor, int group, bool half, Sink& sink) {
    if (levels == 0) return encode_scaled_row<ScaledInt4, Lane>(row, factor, group, half, sink);
    if (levels == 1) return encode_scaled_row<ScaledInt8, Lane>(row, factor, group, half, sink);
    if (levels == 2) return encode_scaled_row<ScaledFp8, Lane>(row, factor, group, half, sink);
    return encode_scaled_row<BareFp8, Lane>(row, factor, group, half, sink);
}

}  // namespace
