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
    const float* panels;      // U from position `first` on, as [positions / kPanel][columns][kPanel]
    const float* pivots;      // D, by position
    const float* importance;  // D, by column
    int first = 0;

    // U[i][j ... j + kPanel), for a j that starts a panel.
    LANE_FN const float* panel_row(int i, int j) const {
        return panels + (int64_t((j - first) / kPanel) * columns + i) * kPanel;
    }
};

template <class Item> using Pointer = Item*;

// `Items` is anything that can be indexed and offset like a pointer.
template <class Format, class Lane, template <class> class Items = Pointer> struct RowState {
    Items<Lane> values;            // by column
    Items<Lane> errors;            // by position; until one is rounded, its value plus the errors carried to it
    Items<Word<Lane>> codes;       // by column
    Scales<Format, Lane>* scales;  // by block
};

// Carries the errors of positions [from, to) to the panel at `at`. Splitting the range changes no bit.
template <class Lane, class Errors> LANE_FN void carry_errors(Errors errors, const Factor& factor, int from, int to, int at) {
    Lane sums[kPanel];
    LANE_UNROLL
    for (int j = 0; j < kPanel; ++j) sums[j] = errors[at + j];
    const float* u = factor.panel_row(from, at);
    for (int i = from; i < to; ++i, u += kPanel) {
        const Lane error = errors[i];
        LANE_UNROLL
        for (int j = 0; j < kPanel; ++j) sums[j] += error * u[j];
    }
    LANE_UNROLL
    for (int j = 0; j < kPanel; ++j) errors[at + j] = sums[j];
}

// One group in the order of rounding, once the groups before it are fixed.
template <int Size, class Lane> struct Group {
    Lane ideal[Size];                    // what it would best hold if it were not rounded
    const float* panels[Size / kPanel];  // the part of U within the group
    const float* pivots;

    LANE_FN const float* coupling(int i, int first) const { return panels[first / kPanel] + i * kPanel; }
};

template <int Size, class Lane, class Row>
LANE_FN void gather_group(const Row& row, const Factor& factor, int start, Group<Size, Lane>& group) {
    for (int first = 0; first < Size; first += kPanel) {
        carry_errors<Lane>(row.errors, factor, factor.first, start, start + first);
        group.panels[first / kPanel] = factor.panel_row(start, start + first);
    }
    for (int i = 0; i < Size; ++i) group.ideal[i] = row.errors[start + i];
    for (int i = 0; i < Size; ++i) {
        const Lane moved = row.values[factor.order[start + i]] - group.ideal[i];
        for (int j = i + 1; j < Size; ++j) group.ideal[j] += moved * group.coupling(i, j)[j % kPanel];
    }
    group.pivots = factor.pivots + start;
}

// Rounds a group with feedback inside it, and returns its loss.
template <class Format, class Lane>
LANE_FN Lane round_group(const Group<Format::group, Lane>& group, const Rounder<Format, Lane>& round, Rounded<Lane>* rounded) {
    Lane misses[Format::group], loss{};
    LANE_ROLLED
    for (int first = 0; first < Format::group; first += kPanel) {
        Lane targets[kPanel];
        LANE_UNROLL
        for (int j = 0; j < kPanel; ++j) targets[j] = group.ideal[first + j];
        for (int i = 0; i < first; ++i) {
            LANE_UNROLL
            for (int j = 0; j < kPanel; ++j) targets[j] += misses[i] * group.coupling(i, first)[j];
        }
        LANE_UNROLL
        for (int j = 0; j < kPanel; ++j) {
            const int i = first + j;
            rounded[i] = round(targets[j]);
            const Lane residual = targets[j] - rounded[i].level;
            loss += residual * residual * group.pivots[i];
            misses[i] = group.ideal[i] - rounded[i].level;
            LANE_UNROLL
            for (int k = j + 1; k < kPanel; ++k) targets[k] += misses[i] * group.coupling(i, first)[k];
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

// A block's units come from its values as they are, so that its groups can be taken in any order.
template <class Format, class Lane, template <class> class Items>
LANE_FN void begin_block(const RowState<Format, Lane, Items>& row, const Factor& factor, int b) {
    const int first = b * Format::size;
    if constexpr (kGroups<Format> == 1) row.scales[b].units = Units<Lane>{Lane{}, Lane{}};
    else row.scales[b] = fit_scales<Format, Lane>(BlockAt<Items<Lane>>{row.values + first}, factor.importance + first);
    for (int i = first; i < first + Format::size; ++i) row.errors[i] = row.values[factor.order[i]];
}

// Rounds the positions from the factor's first up to `end`, to which all earlier errors have been carried.
// Fills their codes and scales, and adds their part of e H e' to `loss`.
template <class Format, class Lane, template <class> class Items>
LANE_FN void round_positions(const RowState<Format, Lane, Items>& row, const Factor& factor, int end, Lane& loss) {
    for (int start = factor.first; start < end; start += Format::group) {
        Group<Format::group, Lane> group;
        Rounded<Lane> rounded[Format::group];
        gather_group(row, factor, start, group);
        const int at = factor.order[start];
        loss += search_group(group, row.scales[at / Format::size], at % Format::size / Format::group, rounded);
        for (int i = 0; i < Format::group; ++i) {
            const int column = factor.order[start + i];
            row.errors[start + i] = row.values[column] - rounded[i].level;
            row.codes[column] = rounded[i].code;
        }
    }
}

template <class Format, class Lane, template <class> class Items, class Sink>
LANE_FN void pack_block(const RowState<Format, Lane, Items>& row, int b, Sink& sink) {
    Codes<Format, Lane> codes;
    for (int i = 0; i < Format::size; i += 4) codes.put(i, row.codes + (b * Format::size + i));
    store_scales(row.scales[b], sink);
    codes.store(sink);
}

}  // namespace
