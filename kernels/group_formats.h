// The group formats. A block is one group, stored as its codes, lowest bits first, then its 16-bit scale and, if it is
// affine, its 16-bit offset. Its length is known only at run time and can be the row's, so they are encoded as
// feedback is, even without a factor.
#pragma once

#include "feedback.h"
#include "group_levels.h"

namespace {

// Bare float8_e4m3fn values, which a runtime widens as it loads them: the scale is 1, and is not stored.
struct NoScale {};
template <class Scale> constexpr int kScaleBytes = 2;
template <> constexpr int kScaleBytes<NoScale> = 0;

template <class Levels, class Scale> struct Grouped : Levels {
    static constexpr int size = 0, group = 0, bytes = kScaleBytes<Scale> * (Levels::affine ? 2 : 1);  // besides the codes
};

using INT_F16 = Grouped<Symmetric, F16>;
using INT_BF16 = Grouped<Symmetric, BF16>;
using AFFINE_F16 = Grouped<Affine, F16>;
using AFFINE_BF16 = Grouped<Affine, BF16>;
using FP8_F16 = Grouped<Fp8, F16>;
using FP8_BF16 = Grouped<Fp8, BF16>;
using FP8_none = Grouped<Fp8, NoScale>;

template <class Levels, class Scale, class Lane> struct Scales<Grouped<Levels, Scale>, Lane> {
    Lane scale, offset;
};

template <class Format, class Lane, template <class> class Items> LANE_FN int code_bits(const Row<Format, Lane, Items>& row) {
    return (row.block_bytes - Format::bytes) / (row.block_size / 8);
}

template <class Lane> LANE_FN Lane nearest_scale(F16, Lane x) { return storable(x); }
template <class Lane> LANE_FN Lane nearest_scale(BF16, Lane x) { return BF16::widen(BF16::narrow(x)); }

// As Rounder, for a grid that is a value.
template <class Levels, class Lane> struct GroupRounder {
    static constexpr int width = 1;
    decltype(Levels::grid(8)) grid;
    Lane step, offset, per_step;

    LANE_FN GroupRounder(int bits, Lane step, Lane offset) : grid(Levels::grid(bits)), step(step), offset(offset), per_step(inverse_or_zero(step)) {}

    LANE_FN void operator()(const Lane* x, const float*, Rounded<Lane>* found) const {
        const Rounded<Lane> rounded = grid.round((Levels::affine ? *x - offset : *x) * per_step);
        *found = {Levels::affine ? rounded.level * step + offset : rounded.level * step, rounded.code};
    }
};

// With feedback, a trial costs the square of the group's length; past this, only a few get it.
constexpr int kLongGroup = 128;

// The searches take the range of what the group would best hold, and `attempt(scale, offset, feed_back)`, which rounds
// it and gives the loss. The first trial clips nothing, the wide ones follow, and the rest look near the best so far.
template <class Levels, class Scale, bool Fed, class Lane, class Team, class Attempt>
LANE_FN void search_scale(int bits, int count, Lane extreme, Scales<Grouped<Levels, Scale>, Lane>& best, Team team, Attempt attempt) {
    const auto grid = Levels::grid(bits);
    const Reach reach = Levels::reach(bits);
    if (!Levels::signed_scale) extreme = -magnitude(extreme);
    const bool is_long = count > kLongGroup;
    const int wide = Fed ? Levels::trials : Levels::trials / 2, last = wide + (is_long ? 3 : wide / 3);
    const float span = (is_long ? reach.most_of_long : reach.most) - reach.least;
    Lane best_loss = splat<Lane>(3e38f);
    best = {nearest_scale(Scale{}, extreme * (1.0f / grid.lowest)), Lane{}};
    Square point;
    LANE_ROLLED
    for (int i = 0; i < last; ++i, point.advance()) {
        for (; i < wide && !team.takes(i); ++i) point.advance();
        if (i == wide) team.agree(best_loss, best.scale, best.offset);
        Lane trial = best.scale;
        if (i > 0 && i < wide) {
            const float end_of_grid = Levels::signed_scale && point.v > 0.8f ? grid.highest : grid.lowest;
            trial = extreme * (1.0f / (end_of_grid * (reach.least + span * point.u)));
        } else if (i >= wide) {
            // Feedback spreads the values, so a scale that was found without it is on the small side.
            const float move = Fed && is_long ? 0.3f * float(i - wide) : 0.5f * (2 * point.u - 1);
            trial = best.scale * (1.0f + move / float(1 << bits));
        }
        if (Fed && is_long && i == wide) best_loss = splat<Lane>(3e38f);
        const Lane loss = attempt(trial = nearest_scale(Scale{}, trial), Lane{}, !is_long || i >= wide);
        const auto better = loss < best_loss;
        team.judged(i, better);
        best_loss = better ? loss : best_loss, best.scale = better ? trial : best.scale;
    }
}

template <class Scale, bool Fed, class Lane, class Team, class Attempt>
LANE_FN void search_placement(int bits, int count, Range<Lane> range, Scales<Grouped<Affine, Scale>, Lane>& best, Team team, Attempt attempt) {
    const float top = Affine::grid(bits).highest;
    const Range<float> overhang = Affine::overhang(bits, count);
    const int wide = Fed ? Affine::trials : Affine::trials / 2, last = wide + (Fed ? 12 : 7);
    Lane best_loss = splat<Lane>(3e38f);
    best = {Lane{}, nearest_scale(Scale{}, range.low)};
    Square point;
    LANE_ROLLED
    for (int i = 0; i < last; ++i, point.advance()) {
        for (; i < wide && !team.takes(i); ++i) point.advance();
        if (i == wide) team.agree(best_loss, best.scale, best.offset);
        Range<Lane> ends = range;  // of the grid
        if (i > 0 && i < wide) {
            const float under = overhang.low + (overhang.high - overhang.low) * point.u;
            const float over = overhang.low + (overhang.high - overhang.low) * point.v;
            const Lane step = (range.high - range.low) * (1.0f / (top + under + over));
            ends = {range.low + step * under, range.high - step * over};
        } else if (i >= wide) {
            constexpr float move = 0.18f;
            ends = {best.offset + best.scale * (move * (2 * point.u - 1)), best.offset + best.scale * (top + move * (2 * point.v - 1))};
        }
        const Lane offset = nearest_scale(Scale{}, ends.low);
        const Lane scale = nearest_scale(Scale{}, (ends.high - offset) * (1.0f / top));
        const Lane loss = attempt(scale, offset, true);
        const auto better = loss < best_loss;
        team.judged(i, better);
        best_loss = better ? loss : best_loss;
        best = {better ? scale : best.scale, better ? offset : best.offset};
    }
}

template <class Levels, class Scale, class Lane, template <class> class Items, class Factor>
LANE_FN Lane round_group(const Row<Grouped<Levels, Scale>, Lane, Items>& row, Factor factor, int start) {
    constexpr bool fed = Factor::feeds_back;
    const int count = row.block_size, bits = code_bits(row);
    const int32_t* order = row.order + start;
    const float* pivots = row.pivots + start;
    const Items<Lane> carried = row.errors + start, errors = row.spare;
    const auto miss = [&](int i, Rounded<Lane> found) { return row.values[order[i]] - found.level; };
    Scales<Grouped<Levels, Scale>, Lane> best{splat<Lane>(1), Lane{}};
    if constexpr (kScaleBytes<Scale> > 0) {
        const auto attempt = [&](Lane scale, Lane offset, bool feed_back) {
            const GroupRounder<Levels, Lane> step(bits, scale, offset);
            return fed && !feed_back ? walk<Lane>(IdentityFactor{}, pivots, count, step, carried, errors, miss)
                                     : walk<Lane>(factor, pivots, count, step, carried, errors, miss);
        };
        if (fed) walk<Lane>(factor, pivots, count, Unrounded{}, carried, errors, miss);
        Lane extreme{};
        Range<Lane> range{splat<Lane>(3e38f), splat<Lane>(-3e38f)};
        for (int i = 0; i < count; ++i) {
            const Lane ideal = fed ? row.values[order[i]] - errors[i] : carried[i];
            extreme = magnitude(ideal) > magnitude(extreme) ? ideal : extreme;
            range = {lesser(range.low, ideal), greater(range.high, ideal)};
        }
        if constexpr (Levels::affine) search_placement<Scale, fed>(bits, count, range, best, row.team, attempt);
        else search_scale<Levels, Scale, fed>(bits, count, extreme, best, row.team, attempt);
    }
    row.team.meet();
    if (!row.team.leads()) return Lane{};
    row.scales[order[0] / count] = best;
    return walk<Lane>(factor, pivots, count, GroupRounder<Levels, Lane>(bits, best.scale, best.offset), carried, carried,
                      [&](int i, Rounded<Lane> found) { return row.codes[order[i]] = found.code, miss(i, found); });
}

template <class Levels, class Scale, class Lane, template <class> class Items>
LANE_FN void fit_block(const Row<Grouped<Levels, Scale>, Lane, Items>&, int) {}

template <class Levels, class Scale, class Lane, template <class> class Items, class Sink>
LANE_FN void pack_block(const Row<Grouped<Levels, Scale>, Lane, Items>& row, int b, Sink& sink) {
    const int bits = code_bits(row);
    const Items<Word<Lane>> codes = row.codes + b * row.block_size;
    Word<Lane> word{};
    int at = 0;
    for (int i = 0, filled = 0; i < row.block_size; ++i) {
        word |= codes[i] << filled;
        if ((filled += bits) >= 16) sink.put16(at, word), word >>= 16, filled -= 16, at += 2;
    }
    if constexpr (kScaleBytes<Scale> > 0) sink.put16(at, Scale::narrow(row.scales[b].scale));
    if constexpr (Levels::affine) sink.put16(at + 2, Scale::narrow(row.scales[b].offset));
}

}  // namespace

#define TENSORROLL_GROUP_FORMATS(X) X(INT_F16) X(INT_BF16) X(AFFINE_F16) X(AFFINE_BF16) X(FP8_F16) X(FP8_BF16) X(FP8_none)
