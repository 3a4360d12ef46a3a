// The loops around the roll container's kernels. Compiled once an instruction set, named by TENSORROLL_SET.
#include "books.h"
#include "in_order.h"
#include "turning.h"

#include "../kernels/circuit.h"
#include "../kernels/trellis.h"

namespace {

using namespace tensorroll;

void store_paths(const Codebook& book, const Words* codes, int used, uint8_t* stored) {
    Words branches[kBranchWords], fours[2 * kFields];
    uint32_t runs[kLanes][kMostRunWords + 2], own_fours[kLanes][2 * kFields];
    gather_path(book, codes, branches, fours);
    from_lanes(branches, kBranchWords, runs, kMostRunWords + 2, kLanes);
    from_lanes(fours, 2 * kFields, own_fours, 2 * kFields, kLanes);
    for (int lane = 0; lane < used; ++lane) {
        pack_fractions(book, own_fours[lane], runs[lane]);
        memcpy(stored + lane * book.run_bytes, runs[lane], book.run_bytes);
    }
}

void encode(const Levels& levels, const float* values, int64_t runs, uint8_t* stored) {
    with_book(levels, [&](const auto book) {
        for (int64_t first = 0; first < runs; first += kLanes) {
            const int used = int(runs - first < kLanes ? runs - first : kLanes), words = book.run_bytes / 4;
            Floats x[kRunValues];
            Words codes[kRunValues], run[kMostRunWords];
            to_lanes<kFetchAhead>(values + first * kRunValues, kRunValues, used, kRunValues, x);
            if (levels.trellis) {
                trellis_path(book, x, codes);
                store_paths(book, codes, used, stored + first * book.run_bytes);
            } else {
                nearest_levels(book, x, kRunValues, codes);
                pack_levels(book, codes, run);
                from_lanes(run, words, stored + first * book.run_bytes, words, used);
            }
        }
    });
}

void decode(const Levels& levels, const uint8_t* stored, int64_t runs, float* values) {
    with_book(levels, [&](const auto book) {
        for (int64_t first = 0; first < runs; first += kLanes) {
            Words run[kMostRunWords];
            Floats x[kRunValues];
            to_lanes(stored + first * book.run_bytes, book.run_bytes / 4, runs - first, book.run_bytes / 4, run);
            if (levels.trellis) decode_path(book, run, x);
            else decode_levels(book, run, x);
            from_lanes<kFetchAhead>(x, kRunValues, values + first * kRunValues, kRunValues, runs - first);
        }
    });
}

void piece_errors(const Levels& levels, const float* values, const float* scales, int64_t pieces, float* errors) {
    with_book(levels, [&](const auto book) {
        for (int64_t first = 0; first < pieces; first += kLanes) {
            Floats x[kPieceValues], scale;
            to_lanes(values + first * kPieceValues, kPieceValues, pieces - first, kPieceValues, x);
            to_lanes(scales + first, 1, pieces - first, 1, &scale);
            const Floats error = piece_error(book, x, scale);
            from_lanes(&error, 1, errors + first, 1, pieces - first);
        }
    });
}

// Errors reach far strips a span of columns at a time, so that they are read once for the span.
void feed_back(const Levels& levels, const Columns& columns, uint8_t* stored) {
    constexpr int64_t kSpan = 16 * kPanel;
    const int64_t count = columns.count, length = columns.length, strip = kPanel * length, runs = strip / kRunValues;
    const Scratch<float> errors(count * length), weights(kSpan * count), scaled(strip);
    const auto carry = [&](int64_t to, int64_t targets, int64_t from, int64_t end) {
        const View left{weights.items + to % kSpan * count + from, targets, end - from, count, 1};
        OF_THIS_SET(dense_).add_product(left, {errors.items + from * length, end - from, length, length, 1}, errors.items + to * length);
    };
    memcpy(errors.items, columns.values, sizeof(float) * count * length);
    for (int64_t first = 0; first < count; first += kSpan) {
        const int64_t end = first + kSpan < count ? first + kSpan : count;
        for (int64_t at = first; at < end; at += kPanel) {
            OF_THIS_SET(dense_).transpose({columns.panels + at * count, at, kPanel, kPanel, 1}, weights.items + (at - first) * count, count);
        }
        carry(first, end - first, 0, first);
        for (int64_t at = first; at < end; at += kPanel, stored += runs * levels.run_bytes) {
            const float *values = columns.values + at * length, *scales = columns.scales + at * length;
            float* own = errors.items + at * length;
            carry(at, kPanel, first, at);
            for (int64_t i = 0; i < strip; ++i) scaled.items[i] = own[i] / scales[i];
            encode(levels, scaled.items, runs, stored);
            decode(levels, stored, runs, scaled.items);
            for (int64_t i = 0; i < strip; ++i) own[i] = values[i] - scaled.items[i] * scales[i];
        }
    }
}

void apply_gates(const Gates& gates, const float* values, int64_t blocks, float* out) {
    const Circuit circuit{gates.turns, gates.qubits, gates.entangled, gates.inverse};
    const int size = 1 << gates.qubits;
    Floats block[1 << kMostQubits], result[1 << kMostQubits];
    for (int64_t first = 0; first < blocks; first += kLanes) {
        to_lanes<kFetchAhead>(values + first * size, size, blocks - first, size, block);
        run_circuit(circuit, block, result);
        from_lanes<kFetchAhead>(result, size, out + first * size, size, blocks - first);
    }
}

}  // namespace

const RunKernels tensorroll::OF_THIS_SET(runs_){encode, decode, piece_errors, feed_back, apply_gates};
