// Fit scales: from each group's best step and offset to the ones that the block can store.
#pragma once

#include "fit_group.h"
#include "floats.h"

namespace {

// A group's step and offset, each as a number of its block's units. One group a block: both are 1.
template <class Lane> struct Counts {
    Lane step, offset;
};

template <class Lane> struct Units {
    Lane step, offset;
};

template <class Format, class Lane> struct Scales {
    Units<Lane> units;
    Counts<Lane> counts[kGroups<Format>];

    LANE_FN Lane step(int g) const { return units.step * counts[g].step; }
    LANE_FN Lane offset(int g) const { return units.offset * counts[g].offset; }
};

// The nearest half, but never zero for a value that is not, and never a negative zero.
template <class Lane> LANE_FN Lane storable(Lane x) {
    const Lane size = greater(magnitude(x), splat<Lane>(F16::least));
    const Lane half = F16::nearest(x < 0.0f ? -size : size);
    return magnitude(x) > 1e-20f ? half : Lane{};
}

// The counts nearest a fit in error; adds to `error` what they cost. `per` is 1 / units.
template <class Format, class Lane>
LANE_FN Counts<Lane> count_units(const GroupFit<Lane>& fit, Units<Lane> units, Units<Lane> per, Lane& error) {
    using Stored = typename Format::Counts;
    const Lane exact = fit.step * per.step;
    if constexpr (!Format::affine) {
        const Lane count = Stored::round(exact).level, miss = count * units.step - fit.step;
        error += fit.qq * miss * miss;
        return {count, Lane{}};
    } else {
        // A step that is off is partly made up for by the offset, so try the count on either side.
        const Lane mean_level = fit.q * (1.0f / fit.weight), variance = fit.qq - fit.q * mean_level;
        Counts<Lane> counts[2];
        Lane errors[2];
        LANE_UNROLL
        for (int side = 0; side < 2; ++side) {
            const Lane steps = Stored::round(exact + (side ? 0.5f : -0.5f)).level;
            const Lane step_miss = steps * units.step - fit.step;
            const Lane wanted = fit.offset - step_miss * mean_level;
            const Lane offsets = Stored::round(wanted * per.offset).level;
            const Lane offset_miss = offsets * units.offset - wanted;
            counts[side] = {steps, offsets};
            errors[side] = variance * step_miss * step_miss + offset_miss * offset_miss * fit.weight;
        }
        const auto upper = errors[1] < errors[0];
        error += upper ? errors[1] : errors[0];
        return {upper ? counts[1].step : counts[0].step, upper ? counts[1].offset : counts[0].offset};
    }
}

template <class Format, class Lane> LANE_FN Scales<Format, Lane> share_units(const GroupFit<Lane>* fits) {
    using Stored = typename Format::Counts;
    constexpr int trials = Format::search().unit_trials;
    Lane widest{}, lowest{};
    LANE_UNROLL
    for (int g = 0; g < kGroups<Format>; ++g) {
        widest = magnitude(fits[g].step) > magnitude(widest) ? fits[g].step : widest;
        lowest = lesser(fits[g].offset, lowest);
    }

    Scales<Format, Lane> best{};
    Lane best_error = splat<Lane>(3e38f);
    for (int i = 0; i < trials; ++i) {
        // Coarser units than the finest possible shift every group's rounding, sometimes for the better.
        const float count = Format::affine ? Stored::highest - float(i) : Stored::lowest + float(i);
        const Units<Lane> units{storable(widest * (1.0f / count)), storable(lowest * (1.0f / count))};
        const Units<Lane> per{inverse_or_zero(units.step), inverse_or_zero(units.offset)};
        Counts<Lane> counts[kGroups<Format>];
        Lane error{};
        LANE_UNROLL
        for (int g = 0; g < kGroups<Format>; ++g) counts[g] = count_units<Format>(fits[g], units, per, error);

        const auto better = error < best_error;
        best_error = better ? error : best_error;
        best.units = {better ? units.step : best.units.step, better ? units.offset : best.units.offset};
        LANE_UNROLL
        for (int g = 0; g < kGroups<Format>; ++g) {
            best.counts[g].step = better ? counts[g].step : best.counts[g].step;
            if (Format::affine) best.counts[g].offset = better ? counts[g].offset : best.counts[g].offset;
        }
    }
    return best;
}

// `block.group<N>(first)` gives N values from `first` on, indexed from zero.
template <class Format, class Lane, class Block, class Weights>
LANE_FN Scales<Format, Lane> fit_scales(const Block& block, Weights w) {
    GroupFit<Lane> fits[kGroups<Format>];
    for (int g = 0; g < kGroups<Format>; ++g) {
        const int first = g * Format::group;
        fits[g] = fit_group<Format, Lane>(block.template group<Format::group>(first), w + first);
    }
    if constexpr (kGroups<Format> > 1) {
        return share_units<Format>(fits);
    } else {
        const Lane one = splat<Lane>(1.0f);
        return {{storable(fits[0].step), storable(fits[0].offset)}, {{one, one}}};
    }
}

}  // namespace
