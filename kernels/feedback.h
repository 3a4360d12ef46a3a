// Error feedback, for any rounding step and any factor. A lane, or a team of them, owns a whole row.
//
// With the columns in the order of rounding, H = U D U' for a unit upper triangular U, and a row's loss is
//     e H e' = r D r',     r[j] = e[j] + sum over i < j of e[i] U[i][j],     e = value - decoded.
// So each value is rounded after adding the errors before it, weighted by U: GPTQ, without inverting H.
// For a step that rounds 4 or 8 values at once, D has blocks of that width, and within them U is the identity.
#pragma once

#include "block.h"

namespace {

constexpr int kPanel = 8;

// A factor is U, behind `carry` and `pass`; `at` and `start` are multiples of kPanel. Each walk has its own copy
// and never lowers `to`, so a factor may keep running sums of the errors instead of reading them again.
struct DenseFactor {
    static constexpr bool feeds_back = true;
    const float* panels;  // [positions / kPanel][columns][kPanel]
    int64_t columns;

    // The factor of the positions from `start` on, which it numbers from zero.
    LANE_FN DenseFactor from(int start) const { return {panels + start * (columns + kPanel), columns}; }

    // Adds the errors of the positions below `to` to the panel at `at`. Splitting the range changes no bit.
    template <class Lane, class Errors> LANE_FN void carry(Errors errors, int to, int at, Lane* targets) const {
        const float* u = panels + at * columns;
        for (int i = 0; i < to; ++i, u += kPanel) {
            const Lane error = errors[i];
            LANE_UNROLL
            for (int j = 0; j < kPanel; ++j) targets[j] = multiply_add(error, u[j], targets[j]);
        }
    }

    // Adds the error of position at + i to the target of at + j, in the same panel.
    template <class Lane> LANE_FN void pass(Lane error, int at, int i, int j, Lane& target) const {
        target = multiply_add(error, panels[at * (columns + kPanel) + i * kPanel + j], target);
    }
};

// U is the identity, and D each column's importance.
struct IdentityFactor {
    static constexpr bool feeds_back = false;
    LANE_FN IdentityFactor from(int) const { return {}; }
    template <class Lane, class Errors> LANE_FN void carry(Errors, int, int, Lane*) const {}
    template <class Lane> LANE_FN void pass(Lane, int, int, int, Lane&) const {}
};

// A step rounds `width` targets, given their block of D. This one finds what they would best hold.
struct Unrounded {
    static constexpr int width = 1;
    template <class Lane> LANE_FN void operator()(const Lane* x, const float*, Rounded<Lane>* rounded) const { *rounded = {*x, Word<Lane>{}}; }
};

// With this one, a walk over errors only adds up their loss.
struct Zeroed {
    static constexpr int width = 1;
    template <class Lane> LANE_FN void operator()(const Lane*, const float*, Rounded<Lane>* rounded) const { *rounded = {Lane{}, Word<Lane>{}}; }
};

// Rounds `count` positions, which start out as `carried`, and returns their loss. `pivots` is D, as [count][width].
// `keep(position, rounded)` stores what the caller needs, and returns the error to pass on.
template <class Lane, class Factor, class Step, class Carried, class Errors, class Keep>
LANE_FN Lane walk(Factor factor, const float* pivots, int count, const Step& step, Carried carried, Errors errors, Keep keep) {
    constexpr int width = Step::width;
    Lane loss{};
    LANE_ROLLED
    for (int at = 0; at < count; at += kPanel) {
        Lane targets[kPanel];
        LANE_UNROLL
        for (int j = 0; j < kPanel; ++j) targets[j] = carried[at + j];
        factor.carry(errors, at, at, targets);
        LANE_UNROLL
        for (int first = 0; first < kPanel; first += width, pivots += width * width) {
            Rounded<Lane> rounded[width];
            step(targets + first, pivots, rounded);
            LANE_UNROLL
            for (int i = 0; i < width; ++i) {
                const Lane residual = targets[first + i] - rounded[i].level;
                LANE_UNROLL
                for (int j = 0; j < width; ++j) loss += residual * (targets[first + j] - rounded[j].level) * pivots[i * width + j];
                const Lane error = errors[at + first + i] = keep(at + first + i, rounded[i]);
                LANE_UNROLL
                for (int j = first + width; j < kPanel; ++j) factor.pass(error, at, first + i, j, targets[j]);
            }
        }
    }
    return loss;
}

template <class Lane, class Factor, class Errors> LANE_FN void carry_to(Errors panel, Factor& factor, Errors errors, int to, int at) {
    Lane targets[kPanel];
    LANE_UNROLL
    for (int j = 0; j < kPanel; ++j) targets[j] = panel[j];
    factor.carry(errors, to, at, targets);
    LANE_UNROLL
    for (int j = 0; j < kPanel; ++j) panel[j] = targets[j];
}

// Where H is a diagonal plus V V', U is dense only within a strip of positions. Between strips U[i][j] is
// V[i] . gains[j]: a strip's errors are carried into a sum for each vector, and those sums into each later strip.
// Both are products in the layout of a DenseFactor. Rounding strip by strip, the caller makes them. This factor makes
// them itself, for a group that is a whole row and is walked several times.
template <class Sums> struct StripFactor {
    static constexpr bool feeds_back = true;
    const float *panels, *vectors, *gains;
    int64_t columns, strip, rank;
    Sums sums;

    template <class Lane, class Errors> LANE_FN void carry(Errors errors, int to, int at, Lane* targets) const {
        const int first = at - at % int(strip);
        for (int k = 0; at == 0 && k < rank; ++k) sums[k] = Lane{};
        if (at && at == first) {
            const DenseFactor before{vectors + (first - strip) * kPanel, columns};
            for (int k = 0; k < rank; k += kPanel) carry_to<Lane>(sums + k, before, errors + int(first - strip), int(strip), k);
        }
        if (first) DenseFactor{gains, rank}.carry(sums, int(rank), at, targets);
        DenseFactor{panels, strip}.carry(errors + first, to - first, at, targets);
    }

    template <class Lane> LANE_FN void pass(Lane error, int at, int i, int j, Lane& target) const {
        target = multiply_add(error, panels[at * strip + (at % int(strip) + i) * kPanel + j], target);
    }
};

template <class Item> using Pointer = Item*;

// A team shares out the trials of a group's scales that do not depend on one another, and then agrees on the winner
// that one lane would have found: the earliest of least loss. Only its leader writes to the row. This is a team of one.
struct Alone {
    LANE_FN bool leads() const { return true; }
    LANE_FN bool takes(int) const { return true; }
    template <class Mask> LANE_FN void judged(int, Mask) {}
    template <class Lane> LANE_FN void agree(Lane&, Lane&, Lane&) {}
    LANE_FN void meet() const {}
};

template <template <class> class Items> struct TeamOf {
    using Team = Alone;
};

// A kind of format overloads fit_block, round_group and pack_block for its rows.
// `Items` is anything that can be indexed and offset like a pointer.
template <class Format, class Lane, template <class> class Items = Pointer> struct Row {
    int block_size;
    const int32_t* order;              // position -> column, keeping each group together
    const float *pivots, *importance;  // D by position, and its diagonal by column
    Items<Lane> values;                // by column
    Items<Lane> errors;                // by position; until one is rounded, its value plus the errors carried to it
    Items<Lane> spare;                 // a block long, and each member's own
    Items<Word<Lane>> codes;           // by column
    Scales<Format, Lane>* scales;      // by block
    const Lattice* lattice;
    int block_bytes = 0;
    typename TeamOf<Items>::Team team{};

    LANE_FN void begin_block(int b) const {
        fit_block(*this, b);
        for (int i = b * block_size; i < (b + 1) * block_size; ++i) errors[i] = values[order[i]];
    }

    // Rounds the positions [first, end), to which all earlier errors have been carried, and adds their part of e H e'.
    // The factor numbers them from zero.
    template <class Factor> LANE_FN void round(Factor factor, int first, int end, Lane& loss) const {
        const int group = Format::group ? Format::group : block_size;
        for (int start = first; start < end; start += group) {
            for (int at = start; at < start + group; at += kPanel) {
                while (at < start + group && !team.takes(at / kPanel)) at += kPanel;
                if (at < start + group) carry_to<Lane>(errors + at, factor, errors + first, start - first, at - first);
            }
            team.meet();
            loss += round_group(*this, factor.from(start - first), start);
            team.meet();
        }
    }

    // `panels` start at U[first][first], and are `length` positions long. Only the group formats come here without any.
    LANE_FN void round_strip(const float* panels, int length, int first, int end, Lane& loss) const {
        if constexpr (Format::group == 0) {
            if (!panels) return round(IdentityFactor{}, first, end, loss);
        }
        round(DenseFactor{panels, length}, first, end, loss);
    }
};

}  // namespace
