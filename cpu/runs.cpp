// The loops around the roll container's kernels. Compiled once an instruction set, named by TENSORROLL_SET.
#include "container.h"
#include "in_order.h"
#include "turning.h"

#include "../kernels/circuit.h"
#include "../kernels/trellis.h"

namespace {

using namespace tensorroll;

#if TENSORROLL_LANES >= 8

// A short table is kept in vectors, and a level is a shuffle of those.
template <int Vectors> struct ShuffledBook : Codebook {
    Floats table[Vectors] = {};

    explicit ShuffledBook(const Codebook& book) : Codebook(book) { memcpy(table, levels, sizeof(float) * count); }

    template <int First = 0, int Count = Vectors> LANE_FN Floats level(Words index) const {
#if TENSORROLL_LANES == 16
        if constexpr (Count == 2) return _mm512_permutex2var_ps(table[First], (__m512i)index, table[First + 1]);
#else
        if constexpr (Count == 1) return _mm256_permutevar8x32_ps(table[First], (__m256i)index);
#endif
        else return (SignedWords)index < (First + Count / 2) * kLanes ? level<First, Count / 2>(index) : level<First + Count / 2, Count / 2>(index);
    }
};

#endif

template <class Call> void with_book(const Levels& levels, Call call) {
    const Codebook book{levels.levels, levels.count, levels.run_bytes};
#if TENSORROLL_LANES >= 8
    if (book.count <= 2 * kLanes) return call(ShuffledBook<2>(book));
    if (book.count <= 4 * kLanes) return call(ShuffledBook<4>(book));
    if (book.count <= 8 * kLanes) return call(ShuffledBook<8>(book));
    if (book.count <= 16 * kLanes) return call(ShuffledBook<16>(book));
#endif
    call(book);
}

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
