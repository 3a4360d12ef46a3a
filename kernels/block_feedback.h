// The block formats under error feedback. A group's scales are chosen by trying each candidate with the feedback
// inside the group, and keeping the least loss.
#pragma once

#include "feedback.h"

namespace {

// A step and an offset, as values.
template <class Lane> struct Placement {
    Lane step, offset;
};

// Four times as many trials lower the loss by a further 1 to 3 per cent.
constexpr int kWideTrials = 19, kNearTrials = 8;
static_assert(kWideTrials % 2 == 1, "with the plain fit, they make whole pairs");

// Two trials in one walk. Each value waits for the error of the one before, so one trial leaves a core half idle.
template <class Lane> struct Pair {
    Lane a, b;

    LANE_FN Pair operator-(Pair other) const { return {a - other.a, b - other.b}; }
    LANE_FN Pair operator*(Pair other) const { return {a * other.a, b * other.b}; }
    LANE_FN Pair operator*(float other) const { return {a * other, b * other}; }
    LANE_FN void operator+=(Pair other) { a += other.a, b += other.b; }
};

template <class Lane> LANE_FN Pair<Lane> multiply_add(Pair<Lane> x, float u, Pair<Lane> sum) {
    return {multiply_add(x.a, u, sum.a), multiply_add(x.b, u, sum.b)};
}

// Only losses are wanted of a pair, so it has no codes.
template <class Lane> struct Rounded<Pair<Lane>> {
    Pair<Lane> level;
};

template <class Format, class Lane> struct PairRounder {
    static constexpr int width = 1;
    Rounder<Format, Lane> a, b;
    LANE_FN void operator()(const Pair<Lane>* x, const float*, Rounded<Pair<Lane>>* rounded) const { rounded->level = {a(x->a).level, b(x->b).level}; }
};

template <class Lane> struct Twice {
    const Lane* values;
    LANE_FN Pair<Lane> operator[](int i) const { return {values[i], values[i]}; }
};

// Puts the group's extremes near the ends of the grid, over a wider span than the plain search tries.
template <class Format, class Lane> LANE_FN Placement<Lane> wide_trial(Range<Lane> range, Square point) {
    using Grid = typename Format::Grid;
    constexpr Search search = Format::search();
    constexpr float least = 2.5f * search.least, span = 2 * search.most - least;
    const float under = least + span * point.u;
    if constexpr (Format::affine) {
        if (kGroups<Format> > 1) range.low = lesser(range.low, Lane{});
        const Lane step = (range.high - range.low) * (1.0f / (Grid::highest + under + least + span * point.v));
        return {step, range.low + step * under};
    } else {
        const float reach = search.mirrored && point.v > 0.55f ? Grid::highest + under : Grid::lowest - under;
        return {(range.high > -range.low ? range.high : range.low) * (1.0f / reach), Lane{}};
    }
}

// Moves the best so far by a fraction of a level at the ends of the grid, or by a whole unit if that is more.
template <class Format, class Lane> LANE_FN Placement<Lane> near_trial(Placement<Lane> best, Units<Lane> units, Square point) {
    constexpr float levels = float(1 << (Format::Low::bits + Format::High::bits));
    constexpr float counted = kGroups<Format> > 1 ? 1.4f : 0.0f;
    const Lane size = magnitude(best.step);
    const Lane step_move = greater(size * (0.8f / levels), magnitude(units.step) * counted) * (2 * point.u - 1);
    if constexpr (!Format::affine) return {best.step + step_move, Lane{}};
    const Lane offset_move = greater(size * 0.2f, magnitude(units.offset) * counted) * (2 * point.v - 1);
    return {best.step + step_move, best.offset - step_move * (levels / 2) + offset_move};
}

// The nearest placement that the block can store.
template <class Format, class Lane> LANE_FN Placement<Lane> snap(Placement<Lane> wanted, Units<Lane> units, Units<Lane> per) {
    if constexpr (kGroups<Format> == 1) {
        return {storable(wanted.step), storable(wanted.offset)};
    } else {
        return {units.step * Format::Counts::round(wanted.step * per.step).level,
                units.offset * Format::Counts::round(wanted.offset * per.offset).level};
    }
}

// Chooses the scales of the group at `start`, leaves its codes and errors in the row, and returns its loss.
template <class Format, class Lane, template <class> class Items, class Factor>
LANE_FN Lane round_group(const Row<Format, Lane, Items>& row, Factor factor, int start) {
    const int32_t* order = row.order + start;
    const float* pivots = row.pivots + start;
    Lane ideal[Format::group], misses[Format::group];  // `ideal` is what it would best hold if it were not rounded
    walk<Lane>(factor, pivots, Format::group, Unrounded{}, row.errors + start, +misses,
               [&](int i, Rounded<Lane> found) { return row.values[order[i]] - (ideal[i] = found.level); });

    Scales<Format, Lane>& scales = row.scales[order[0] / Format::size];
    const Units<Lane> units = scales.units, per{inverse_or_zero(units.step), inverse_or_zero(units.offset)};
    const Range<Lane> range = range_of<Format::group, Lane>(ideal);
    const GroupFit<Lane> fit = fit_group<Format, Lane>(ideal, pivots);
    Placement<Lane> best = snap<Format, Lane>({fit.step, fit.offset}, units, per);
    Lane best_loss = splat<Lane>(3e38f);
    Square point;
    const auto trial = [&](int i) {  // The first is the plain fit.
        const Placement<Lane> wanted = i <= kWideTrials ? wide_trial<Format>(range, point) : near_trial<Format>(best, units, point);
        point.advance();
        return i ? snap<Format>(wanted, units, per) : best;
    };
    auto team = row.team;
    const auto consider = [&](int i, Placement<Lane> tried, Lane loss) {
        const auto better = loss < best_loss;
        team.judged(i, better);
        best_loss = better ? loss : best_loss;
        best = {better ? tried.step : best.step, better ? tried.offset : best.offset};
    };
    LANE_ROLLED
    for (int i = 0; i <= kWideTrials + kNearTrials; i += 2) {
        for (; i < kWideTrials && !team.takes(i / 2); i += 2) point.advance(), point.advance();
        if (i == kWideTrials + 1) team.agree(best_loss, best.step, best.offset);
        const Placement<Lane> a = trial(i), b = trial(i + 1);
        const PairRounder<Format, Lane> round{{a.step, a.offset}, {b.step, b.offset}};
        const Twice<Lane> both{ideal};
        Pair<Lane> errors[Format::group];
        const auto losses = walk<Pair<Lane>>(factor, pivots, Format::group, round, both, +errors,
                                             [&](int j, Rounded<Pair<Lane>> found) { return both[j] - found.level; });
        consider(i, a, losses.a), consider(i + 1, b, losses.b);
    }
    team.meet();
    if (!team.leads()) return best_loss;
    walk<Lane>(factor, pivots, Format::group, Rounder<Format, Lane>(best.step, best.offset), +ideal, +misses, [&](int i, Rounded<Lane> found) {
        row.errors[start + i] = row.values[order[i]] - found.level, row.codes[order[i]] = found.code;
        return ideal[i] - found.level;
    });

    if constexpr (kGroups<Format> == 1) {
        scales = Scales<Format, Lane>{{best.step, best.offset}, {{splat<Lane>(1.0f), splat<Lane>(1.0f)}}};
    } else {
        const int g = order[0] % Format::size / Format::group;
        scales.counts[g] = {round_nearest(best.step * per.step), round_nearest(best.offset * per.offset)};
    }
    return best_loss;
}

// A block's units come from its values as they are, so that its groups can be taken in any order.
template <class Format, class Lane, template <class> class Items> LANE_FN void fit_block(const Row<Format, Lane, Items>& row, int b) {
    const int first = b * Format::size;
    if constexpr (kGroups<Format> == 1) row.scales[b].units = Units<Lane>{Lane{}, Lane{}};
    else row.scales[b] = fit_scales<Format, Lane>(BlockAt<Items<Lane>>{row.values + first}, row.importance + first);
}

template <class Format, class Lane, template <class> class Items, class Sink>
LANE_FN void pack_block(const Row<Format, Lane, Items>& row, int b, Sink& sink) {
    Codes<Format, Lane> codes;
    for (int i = 0; i < Format::size; i += 4) codes.put(i, row.codes + (b * Format::size + i));
    store_scales(row.scales[b], sink);
    codes.store(sink);
}

}  // namespace
