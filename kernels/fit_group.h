// The step and offset that suit one group best, before they are rounded for storage.
#pragma once

#include "formats.h"

namespace {

// Importance is one positive number a column, shared by all lanes: `const float*`, or this.
struct Unweighted {
    LANE_FN float operator[](int) const { return 1.0f; }
    LANE_FN Unweighted operator+(int64_t) const { return {}; }
};

// With its levels q held fixed, moving a fit by (ds, do) adds qq ds^2 + 2 q ds do + weight do^2 to its error.
template <class Lane> struct GroupFit {
    Lane step, offset;
    Lane qq, q;
    float weight;
};

template <class Lane> struct Moments {
    Lane q, qq, qx;
};

// Weighted sums over the levels that x * scale + shift rounds to. Even and odd values are summed
// apart, which halves the chain of dependent additions.
template <class Format, class Lane, class Values, class Weights>
LANE_FN Moments<Lane> moments(const Values& x, Weights w, Lane scale, Lane shift) {
    Moments<Lane> sums[2];
    LANE_UNROLL
    for (int i = 0; i < Format::group; ++i) {
        const Lane q = Format::Grid::round(Format::affine ? x[i] * scale + shift : x[i] * scale).level;
        const Lane wq = q * w[i];
        Moments<Lane>& sum = sums[i % 2];
        sum = i < 2 ? Moments<Lane>{wq, wq * q, wq * x[i]}
                    : Moments<Lane>{sum.q + wq, sum.qq + wq * q, sum.qx + wq * x[i]};
    }
    return {sums[0].q + sums[1].q, sums[0].qq + sums[1].qq, sums[0].qx + sums[1].qx};
}

template <class Lane> struct Range {
    Lane low, high;
};

template <int Count, class Lane, class Values> LANE_FN Range<Lane> range_of(const Values& x) {
    Range<Lane> range{x[0], x[0]};
    LANE_UNROLL
    for (int i = 1; i < Count; ++i) range = {lesser(range.low, x[i]), greater(range.high, x[i])};
    return range;
}

LANE_FN float spread(int i, int count, float least, float most) {
    return count > 1 ? least + (most - least) / float(count - 1) * float(i) : 0.0f;
}

// Points that cover the unit square evenly, however many are taken: a low-discrepancy sequence.
struct Square {
    float u = 0.5f, v = 0.5f;
    LANE_FN void advance() {
        u += u < 0.2451223f ? 0.7548777f : -0.2451223f;
        v += v < 0.4301597f ? 0.5698403f : -0.4301597f;
    }
};

// value = step * level. Each trial fixes the levels; least squares then gives their best step.
template <class Format, class Lane, class Values, class Weights>
LANE_FN GroupFit<Lane> fit_symmetric(const Values& x, Weights w) {
    using Grid = typename Format::Grid;
    constexpr Search search = Format::search();
    const Range<Lane> range = range_of<Format::group, Lane>(x);
    const Lane per_extreme = inverse_or_zero(range.high > -range.low ? range.high : range.low);

    GroupFit<Lane> best{};
    Lane best_gain{};
    for (int i = 0; i < search.trials + search.mirrored + search.refits; ++i) {
        const int mirrored = i - search.trials;
        const float reach = mirrored < 0 ? Grid::lowest - spread(i, search.trials, search.least, search.most)
                                         : Grid::highest + spread(mirrored, search.mirrored, search.least, search.most);
        const Lane scale = mirrored < search.mirrored ? per_extreme * reach : inverse_or_zero(best.step);
        const Moments<Lane> sums = moments<Format>(x, w, scale, Lane{});
        const Lane step = sums.qx / greater(sums.qq, splat<Lane>(1e-20f));
        const Lane gain = step * sums.qx;
        const auto better = gain > best_gain;
        best_gain = better ? gain : best_gain;
        best.step = better ? step : best.step;
        best.qq = better ? sums.qq : best.qq;
    }
    return best;
}

// value = step * level + offset. Blocks of several groups can only store offsets that are not positive.
template <class Format, class Lane, class Values, class Weights>
LANE_FN GroupFit<Lane> fit_affine(const Values& x, Weights w) {
    constexpr Search search = Format::search();
    constexpr bool only_negative = kGroups<Format> > 1;
    Range<Lane> range = range_of<Format::group, Lane>(x);
    if (only_negative) range.low = lesser(range.low, Lane{});
    const Lane per_range = inverse_or_zero(range.high - range.low);

    float weight = 0;
    Lane total{};
    LANE_UNROLL
    for (int i = 0; i < Format::group; ++i) weight += w[i], total += x[i] * w[i];
    const float per_weight = 1.0f / weight;
    const Lane mean = total * per_weight;

    GroupFit<Lane> best{Lane{}, Lane{}, Lane{}, Lane{}, weight};
    Lane best_gain = splat<Lane>(-3e38f);
    Square point;
    for (int i = 0; i < search.trials + search.refits; ++i, point.advance()) {
        const float under = search.least + (search.most - search.least) * point.u;
        const float over = search.least + (search.most - search.least) * point.v;
        Lane scale = per_range * (Format::Grid::highest + under + over);
        Lane shift = -(range.low * scale) - under;
        if (i >= search.trials) scale = inverse_or_zero(best.step), shift = -(best.offset * scale);

        const Moments<Lane> sums = moments<Format>(x, w, scale, shift);
        const Lane mean_level = sums.q * per_weight;
        const Lane variance = sums.qq - sums.q * mean_level, covariance = sums.qx - sums.q * mean;
        // When all levels are equal, the variance is only rounding noise.
        Lane step = variance > sums.qq * 1e-5f ? covariance / greater(variance, splat<Lane>(1e-20f)) : Lane{};
        Lane offset = mean - step * mean_level;
        Lane gain = step * covariance;
        if (only_negative) {
            const auto pinned = offset > 0.0f;
            const Lane pinned_step = sums.qx / greater(sums.qq, splat<Lane>(1e-20f));
            step = pinned ? pinned_step : step;
            gain = pinned ? pinned_step * sums.qx - mean * total : gain;
            offset = pinned ? Lane{} : offset;
        }
        const auto better = gain > best_gain;
        best_gain = better ? gain : best_gain;
        best = {better ? step : best.step, better ? offset : best.offset, better ? sums.qq : best.qq,
                better ? sums.q : best.q, weight};
    }
    return best;
}

template <class Format, class Lane, class Values, class Weights>
LANE_FN GroupFit<Lane> fit_group(const Values& x, Weights w) {
    if constexpr (Format::affine) return fit_affine<Format, Lane>(x, w);
    else return fit_symmetric<Format, Lane>(x, w);
}

}  // namespace
