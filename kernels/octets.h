// Encoding the octet formats. A group is rounded at each of the listed steps near a guess, and the best is kept.
#pragma once

#include "feedback.h"
#include "octet_pack.h"

namespace {

// A group's values and their importance, in the order in which they are stored.
template <class Layout, class Lane> struct Group {
    Lane x[Layout::group];
    float w[Layout::group];

    template <class Values, class Weights> LANE_FN void fill(const Values& values, Weights weights) {
        LANE_UNROLL
        for (int i = 0; i < Layout::group; ++i) x[i] = values[i], w[i] = weights[i];
    }
};

template <class Layout, class Lane> struct Choice {
    Lane loss, step;
    Word<Lane> count, octets[Layout::group / 8];

    LANE_FN Lane value(int i) const { return step * Layout::Grid::level(octets[i / 8] >> (4 * (i % 8))); }
};

// The error that it balances is convex in the step, and Newton's method climbs to its least from zero.
template <class Layout, class Lane> LANE_FN Lane guess_step(const Group<Layout, Lane>& group) {
    constexpr StepSearch search = Layout::search();
    if (search.grain == 0) {
        const Range<Lane> range = range_of<Layout::group, Lane>(group.x);
        return greater(magnitude(range.low), magnitude(range.high)) * (1.0f / search.reach);
    }
    float weight = 0;
    for (int i = 0; i < Layout::group; ++i) weight += group.w[i];
    Lane step{};
    LANE_ROLLED
    for (int pass = 0; pass < 4; ++pass) {
        Lane sizes{}, clipped{};
        for (int i = 0; i < Layout::group; ++i) {
            const Lane own = magnitude(group.x[i]) > step * search.reach ? splat<Lane>(group.w[i]) : Lane{};
            sizes += own * magnitude(group.x[i]), clipped += own;
        }
        step = greater(sizes * search.reach / (clipped * (search.reach * search.reach) + search.grain * weight), step);
    }
    return step;
}

// Also gives each group's guess.
template <class Layout, class Lane, class Block, class Weights>
LANE_FN Lane fit_unit(const Block& block, Weights w, Lane* guesses) {
    using Steps = typename Layout::Steps;
    Group<Layout, Lane> group;
    Lane widest{};
    LANE_ROLLED
    for (int g = 0; g < kGroups<Layout>; ++g) {
        group.fill(block.template group<Layout::group>(g * Layout::group), w + g * Layout::group);
        widest = greater(guesses[g] = guess_step(group), widest);
    }
    return Steps::has_unit ? storable(widest * (Layout::search().room / Steps::factor(uint32_t(Steps::most)))) : splat<Lane>(1);
}

// `judge(choice)` gives the loss to go by. The choice comes with its error under the group's importance.
template <class Layout, class Lane, class Judge>
LANE_FN Choice<Layout, Lane> choose_step(const Lattice* lattice, const Group<Layout, Lane>& group, Lane unit, Lane guess, int trials, Judge judge) {
    using Grid = typename Layout::Grid;
    using Steps = typename Layout::Steps;
    const Lane lowest = Steps::count_of(guess * inverse_or_zero(unit)) - 0.5f * float(trials - 1);
    const Word<Lane> first_count = low_bits(clamp(lowest, Steps::least, float(Steps::most + 1 - trials))) & 0xffu;
    Choice<Layout, Lane> best{}, trial;
    LANE_ROLLED
    for (int t = 0; t < trials; ++t) {
        trial.count = first_count + uint32_t(t), trial.step = unit * Steps::factor(trial.count);
        const Lane per_step = inverse_or_zero(trial.step);
        Lane loss{}, scaled[Grid::span];
        LANE_ROLLED
        for (int first = 0; first < Layout::group; first += Grid::span) {
            for (int i = 0; i < Grid::span; ++i) scaled[i] = group.x[first + i] * per_step;
            loss += Grid::round(lattice, +scaled, group.w + first, trial.octets + first / 8);
        }
        trial.loss = loss * trial.step * trial.step;
        trial.loss = judge(trial);
        if (t == 0) best = trial;
        const auto better = trial.loss < best.loss;
        best.loss = better ? trial.loss : best.loss, best.step = better ? trial.step : best.step;
        best.count = better ? trial.count : best.count;
        for (int o = 0; o < Layout::group / 8; ++o) best.octets[o] = better ? trial.octets[o] : best.octets[o];
    }
    return best;
}

template <class Lane, class Layout, class Block, class Weights, class Sink>
LANE_FN Lane encode_block(Octets<Layout>, const Lattice* lattice, const Block& block, Weights w, Sink& sink) {
    Lane guesses[kGroups<Layout>], loss{}, along{}, energy{};
    Scales<Octets<Layout>, Lane> scales{fit_unit<Layout>(block, w, +guesses), {}};
    Word<Lane> octets[Layout::size / 8];
    Group<Layout, Lane> group;
    LANE_ROLLED
    for (int g = 0; g < kGroups<Layout>; ++g) {
        group.fill(block.template group<Layout::group>(g * Layout::group), w + g * Layout::group);
        const auto choice = choose_step(lattice, group, scales.unit, guesses[g], Layout::search().trials, [](const auto& one) { return one.loss; });
        scales.counts[g] = choice.count;
        for (int o = 0; o < Layout::group / 8; ++o) octets[g * Layout::group / 8 + o] = choice.octets[o];
        for (int i = 0; i < Layout::group; ++i) {
            const Lane value = choice.value(i), miss = group.x[i] - value;
            loss += miss * miss * group.w[i], along += miss * value * group.w[i], energy += value * value * group.w[i];
        }
    }
    if (Layout::Steps::has_unit) {  // Least squares gives the best one for these codes.
        const Lane unit = storable(scales.unit * (1.0f + along * inverse_or_zero(energy)));
        const Lane growth = (unit - scales.unit) * inverse_or_zero(scales.unit);
        loss = greater(loss + growth * (growth * energy - (along + along)), Lane{}), scales.unit = unit;
    }
    store_octets(lattice, scales, [&](int o) { return octets[o]; }, sink);
    return loss;
}

template <class Layout, class Lane, template <class> class Items> LANE_FN void fit_block(const Row<Octets<Layout>, Lane, Items>& row, int b) {
    const int first = b * Layout::size;
    Lane guesses[kGroups<Layout>];
    row.scales[b].unit = fit_unit<Layout>(BlockAt<Items<Lane>>{row.values + first}, row.importance + first, +guesses);
}

// A codeword's values lie anywhere among the group's positions, so errors are fed back only from group to group.
// That costs about 1% of the loss. Each step is judged by its true loss. An octet is kept as the code of its first column.
template <class Layout, class Lane, template <class> class Items, class Factor>
LANE_FN Lane round_group(const Row<Octets<Layout>, Lane, Items>& row, Factor factor, int start) {
    const int32_t* order = row.order + start;
    const float* pivots = row.pivots + start;
    const int first = order[0] - order[0] % Layout::group;
    Group<Layout, Lane> group;
    Lane misses[Layout::group], errors[Layout::group];
    walk<Lane>(factor, pivots, Layout::group, Unrounded{}, row.errors + start, +misses, [&](int i, Rounded<Lane> ideal) {
        group.x[order[i] - first] = ideal.level, group.w[order[i] - first] = pivots[i];
        return row.values[order[i]] - ideal.level;
    });

    Scales<Octets<Layout>, Lane>& scales = row.scales[first / Layout::size];
    const auto choice = choose_step(row.lattice, group, scales.unit, guess_step(group), Layout::search().fed_trials, [&](const auto& one) {
        for (int i = 0; i < Layout::group; ++i) errors[i] = group.x[order[i] - first] - one.value(order[i] - first);
        return walk<Lane>(factor, pivots, Layout::group, Zeroed{}, +errors, +misses, [&](int i, Rounded<Lane>) { return errors[i]; });
    });
    scales.counts[first % Layout::size / Layout::group] = choice.count;
    for (int o = 0; o < Layout::group / 8; ++o) row.codes[first + 8 * o] = choice.octets[o];
    for (int i = 0; i < Layout::group; ++i) row.errors[start + i] = row.values[order[i]] - choice.value(order[i] - first);
    return choice.loss;
}

template <class Layout, class Lane, template <class> class Items, class Sink>
LANE_FN void pack_block(const Row<Octets<Layout>, Lane, Items>& row, int b, Sink& sink) {
    store_octets(row.lattice, row.scales[b], [&](int o) { return row.codes[b * Layout::size + 8 * o]; }, sink);
}

}  // namespace
