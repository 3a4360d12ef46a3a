// Error feedback, for every block format. A lane owns a whole row.
//
// With the columns in the order of rounding, H = U D U' for a unit upper triangular U, and a row's loss is
//     e H e' = sum over j of D[j] (e[j] + sum over i < j of e[i] U[i][j])^2,     e = value - decoded.
// So each value is rounded after adding the errors before it, weighted by U: GPTQ, without inverting H.
// A group's scales are chosen by trying each candidate with this feedback and keeping the least loss.
#pragma once

#include "block.h"

namespace {

constexpr int kPanel = 8;

struct Factor {
    int columns;
    const int32_t* order;     // position -> column; runs of 16 and of 32 positions stay within their group
    const float* panels;      // U, as [columns / kPanel][columns][kPanel]
    const float* pivots;      // D, by position
    const float* importance;  // D, by column

    LANE_FN const float* panel_row(int i, int j) const { return panels + (int64_t(j / kPanel) * columns + i) * kPanel; }
};

template <class Format, class Lane> struct RowState {
    const Lane* values;            // by column
    Lane* errors;                  // by position
    Word<Lane>* codes;             // by column
    Scales<Format, Lane>* scales;  // by block
};

// One group in the order of rounding, once the groups before it are fixed.
template <int Size, class Lane> struct Group {
    Lane ideal[Size];  // what it would best hold if it were not rounded
    float coupling[Size][Size];
    const float* pivots;
};

template <int Size, class Lane>
LANE_FN void gather_group(const Lane* values, const Lane* errors, const Factor& factor, int start, Group<Size, Lane>& group) {
    for (int first = 0; first < Size; first += kPanel) {
        Lane sums[kPanel];
        LANE_UNROLL
        for (int j = 0; j < kPanel; ++j) sums[j] = values[factor.order[start + first + j]];
        const float* u = factor.panel_row(0, start + first);
        for (int i = 0; i < start; ++i, u += kPanel) {
            LANE_UNROLL
            for (int j = 0; j < kPanel; ++j) sums[j] += errors[i] * u[j];
        }
        LANE_UNROLL
        for (int j = 0; j < kPanel; ++j) group.ideal[first + j] = sums[j];
        for (int i = 0; i < Size; ++i, u += kPanel) memcpy(&group.coupling[i][first], u, sizeof(float) * kPanel);
    }
    for (int i = 0; i < Size; ++i) {
        const Lane moved = values[factor.order[start + i]] - group.ideal[i];
        for (int j = i + 1; j < Size; ++j) group.ideal[j] += moved * group.coupling[i][j];
    }
    group.pivots = factor.pivots + start;
}

// Rounds a group with feedback inside it, and returns its loss.
template <class Format, class Lane>
LANE_FN Lane round_group(const Group<Format::group, Lane>& group, const Rounder<Format, Lane>& round, Rounded<Lane>* rounded) {
    Lane misses[Format::group], loss{};
    for (int first = 0; first < Format::group; first += kPanel) {
        Lane targets[kPanel];
        LANE_UNROLL
        for (int j = 0; j < kPanel; ++j) targets[j] = group.ideal[first + j];
        for (int i = 0; i < first; ++i) {
            LANE_UNROLL
            for (int j = 0; j < kPanel; ++j) targets[j] += misses[i] * group.coupling[i][first + j];
        }
        LANE_UNROLL
        for (int j = 0; j < kPanel; ++j) {
            const int i = first + j;
            rounded[i] = round(targets[j]);
            const Lane residual = targets[j] - rounded[i].level;
            loss += residual * residual * group.pivots[i];
            misses[i] = group.ideal[i] - rounded[i].level;
            LANE_UNROLL
            for (int k = j + 1; k < kPanel; ++k) targets[k] += misses[i] * group.coupling[i][first + k];
        }
    }
    return loss;
}

// A step and an offset, as values.
template <class Lane> struct Placement {
    Lane step, offset;
};

// Four times as many trials lower the loss by a further 1 to 3 per cent.
constexpr int kWideTrials = 20, kNearTrials = 8;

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

// Chooses group g's scales and rounds it with them.
template <class Format, class Lane>
LANE_FN Lane search_group(const Group<Format::group, Lane>& group, Scales<Format, Lane>& scales, int g, Rounded<Lane>* rounded) {
    const Units<Lane> units = scales.units, per{inverse_or_zero(units.step), inverse_or_zero(units.offset)};
    const Range<Lane> range = range_of<Format::group, Lane>(group.ideal);
    const GroupFit<Lane> fit = fit_group<Format, Lane>(group.ideal, group.pivots);

    Placement<Lane> best = snap<Format, Lane>({fit.step, fit.offset}, units, per);
    Lane best_loss = splat<Lane>(3e38f);
    Square point;
    // The first trial is the plain fit; the last repeats the winner, to leave its codes in `rounded`.
    for (int i = 0, last = kWideTrials + kNearTrials + 1; i <= last; ++i, point.advance()) {
        Placement<Lane> trial = best;
        if (i > 0 && i < last) {
            trial = i <= kWideTrials ? wide_trial<Format>(range, point) : near_trial<Format>(best, units, point);
            trial = snap<Format>(trial, units, per);
        }
        const Lane loss = round_group(group, Rounder<Format, Lane>(trial.step, trial.offset), rounded);
        const auto better = loss < best_loss;
        best_loss = better ? loss : best_loss;
        best = {better ? trial.step : best.step, better ? trial.offset : best.offset};
    }

    if constexpr (kGroups<Format> == 1) {
        scales = Scales<Format, Lane>{{best.step, best.offset}, {{splat<Lane>(1.0f), splat<Lane>(1.0f)}}};
    } else {
        scales.counts[g] = {round_nearest(best.step * per.step), round_nearest(best.offset * per.offset)};
    }
    return best_loss;
}

// Fills the state's codes and scales, and returns e H e'. A block's units come from its values as they are,
// so that its groups can be taken in any order.
template <class Format, class Lane> LANE_FN Lane round_row(const RowState<Format, Lane>& row, const Factor& factor) {
    for (int first = 0; first < factor.columns; first += Format::size) {
        Scales<Format, Lane>& scales = row.scales[first / Format::size];
        if constexpr (kGroups<Format> == 1) scales.units = Units<Lane>{Lane{}, Lane{}};
        else scales = fit_scales<Format, Lane>(BlockAt<Lane>{row.values + first}, factor.importance + first);
    }
    Lane loss{};
    for (int start = 0; start < factor.columns; start += Format::group) {
        Group<Format::group, Lane> group;
        Rounded<Lane> rounded[Format::group];
        gather_group(row.values, row.errors, factor, start, group);
        const int at = factor.order[start];
        loss += search_group(group, row.scales[at / Format::size], at % Format::size / Format::group, rounded);
        for (int i = 0; i < Format::group; ++i) {
            const int column = factor.order[start + i];
            row.errors[start + i] = row.values[column] - rounded[i].level;
            row.codes[column] = rounded[i].code;
        }
    }
    return loss;
}

template <class Format, class Lane, class Sink> LANE_FN void pack_block(const RowState<Format, Lane>& row, int b, Sink& sink) {
    Codes<Format, Lane> codes;
    for (int i = 0; i < Format::size; i += 4) codes.put(i, row.codes + b * Format::size + i);
    store_scales(row.scales[b], sink);
    codes.store(sink);
}

}  // namespace
