// The group formats: value = scale * level. A block is one group, stored as its codes, lowest bits first, and then its
// 16-bit scale. Its length is known only at run time and can be the row's, so a lane owns a row, even without feedback.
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
struct Int4 {
    using Grid = Integers<-8, 7, 4>;
    static constexpr int bits = 4, trials = 32;
    static constexpr bool signed_scale = true;
    static constexpr float least = 0.9f, most = 1.4f, most_of_long = 2.2f;
};

struct Int8 {
    using Grid = Integers<-128, 127, 8>;
    static constexpr int bits = 8, trials = 32;
    static constexpr bool signed_scale = true;
    static constexpr float least = 0.94f, most = 1.01f, most_of_long = 1.08f;
};

struct Fp8 {
    using Grid = E4M3;
    static constexpr int bits = 8, trials = 8;
    static constexpr bool signed_scale = false;
    static constexpr float least = 0.5f, most = 1.0f, most_of_long = 1.0f;
};

// Bare float8_e4m3fn values, which a runtime widens as it loads them: the scale is 1, and is not stored.
struct NoScale {};
template <class Scale> constexpr int kScaleBytes = 2;
template <> constexpr int kScaleBytes<NoScale> = 0;

template <class Levels, class Scale> struct Grouped : Levels {
    static constexpr int size = 0, group = 0, bytes = kScaleBytes<Scale>;  // besides the codes
    static constexpr bool affine = false;
};

using INT4_F16 = Grouped<Int4, F16>;
using INT4_BF16 = Grouped<Int4, BF16>;
using INT8_F16 = Grouped<Int8, F16>;
using INT8_BF16 = Grouped<Int8, BF16>;
using FP8_F16 = Grouped<Fp8, F16>;
using FP8_BF16 = Grouped<Fp8, BF16>;
using FP8_none = Grouped<Fp8, NoScale>;

template <class Levels, class Scale, class Lane> struct Scales<Grouped<Levels, Scale>, Lane> {
    Lane scale;
};

template <class Lane> LANE_FN Lane nearest_scale(F16, Lane x) { return storable(x); }
template <class Lane> LANE_FN Lane nearest_scale(BF16, Lane x) { return BF16::widen(BF16::narrow(x)); }

// With feedback, a trial costs the square of the group's length; past this, only a few get it.
constexpr int kLongGroup = 128;

template <class Levels, class Scale, class Lane, template <class> class Items, class Factor>
LANE_FN Lane round_group(const Row<Grouped<Levels, Scale>, Lane, Items>& row, Factor factor, int start) {
    using Grid = typename Levels::Grid;
    using Step = Rounder<Grouped<Levels, Scale>, Lane>;
    constexpr bool fed = Factor::feeds_back;
    const int count = row.block_size;
    const int32_t* order = row.order + start;
    const float* pivots = row.pivots + start;
    const Items<Lane> carried = row.spare, errors = row.errors + start;
    const auto keep = [&](int i, Rounded<Lane> found) { return row.codes[order[i]] = found.code, row.values[order[i]] - found.level; };
    for (int i = 0; i < count; ++i) carried[i] = errors[i];
    if constexpr (kScaleBytes<Scale> == 0) {
        return walk<Lane>(factor, pivots, count, Step(splat<Lane>(1), Lane{}), carried, errors, keep);
    } else {
        if (fed) walk<Lane>(factor, pivots, count, Unrounded{}, carried, errors, keep);
        Lane extreme{};
        for (int i = 0; i < count; ++i) {
            const Lane ideal = fed ? row.values[order[i]] - errors[i] : carried[i];
            extreme = magnitude(ideal) > magnitude(extreme) ? ideal : extreme;
        }
        if (!Levels::signed_scale) extreme = -magnitude(extreme);

        const bool is_long = count > kLongGroup;
        const int wide = fed ? Levels::trials : Levels::trials / 2, last = wide + (is_long ? 3 : wide / 3);
        const float span = (is_long ? Levels::most_of_long : Levels::most) - Levels::least;
        Lane best = nearest_scale(Scale{}, extreme * (1.0f / Grid::lowest)), best_loss = splat<Lane>(3e38f), loss{};
        Square point;
        // The first trial clips nothing; the last repeats the winner, to leave its codes in the row.
        LANE_ROLLED
        for (int i = 0; i <= last; ++i, point.advance()) {
            Lane trial = best;
            if (i > 0 && i < wide) {
                const float end_of_grid = Levels::signed_scale && point.v > 0.8f ? Grid::highest : Grid::lowest;
                trial = extreme * (1.0f / (end_of_grid * (Levels::least + span * point.u)));
            } else if (i >= wide && i < last) {
                // Feedback spreads the values, so a scale that was found without it is on the small side.
                const float move = fed && is_long ? 0.3f * float(i - wide) : 0.5f * (2 * point.u - 1);
                trial = best * (1.0f + move / float(1 << Levels::bits));
            }
            const Step step(trial = nearest_scale(Scale{}, trial), Lane{});
            if (fed && is_long && i == wide) best_loss = splat<Lane>(3e38f);
            loss = fed && is_long && i < wide ? walk<Lane>(IdentityFactor{}, pivots, count, step, carried, errors, keep)
                                              : walk<Lane>(factor, pivots, count, step, carried, errors, keep);
            const auto better = loss < best_loss;
            best_loss = better ? loss : best_loss, best = better ? trial : best;
        }
        row.scales[order[0] / count].scale = best;
        return loss;
    }
}

template <class Levels, class Scale, class Lane, template <class> class Items>
LANE_FN void fit_block(const Row<Grouped<Levels, Scale>, Lane, Items>&, int) {}

template <class Levels, class Scale, class Lane, template <class> class Items, class Sink>
LANE_FN void pack_block(const Row<Grouped<Levels, Scale>, Lane, Items>& row, int b, Sink& sink) {
    constexpr int per_word = 16 / Levels::bits;
    const int words = row.block_size / per_word;
    const Items<Word<Lane>> codes = row.codes + b * row.block_size;
    for (int i = 0; i < words; ++i) {
        Word<Lane> word{};
        LANE_UNROLL
        for (int j = 0; j < per_word; ++j) word |= codes[i * per_word + j] << (j * Levels::bits);
        sink.put16(2 * i, word);
    }
    if constexpr (kScaleBytes<Scale> > 0) sink.put16(2 * words, Scale::narrow(row.scales[b].scale));
}

}  // namespace

#define TENSORROLL_GROUP_FORMATS(X) X(INT4_F16) X(INT4_BF16) X(INT8_F16) X(INT8_BF16) X(FP8_F16) X(FP8_BF16) X(FP8_none)
