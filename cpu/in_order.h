// The loops around error feedback, in which a lane owns a whole row.
#pragma once

#include "tiles.h"

#include "../kernels/feedback.h"

namespace {

using tensorroll::Job;

inline const Lattice* as_lattice(const void* table) { return static_cast<const Lattice*>(table); }

template <class Item> struct Scratch {
    Item* items;
    explicit Scratch(int64_t count) : items(new Item[count]) {}
    Scratch(const Scratch&) = delete;
    ~Scratch() { delete[] items; }
};

__attribute__((noinline)) inline void carry_all(Floats* targets, int width, DenseFactor factor, Floats* errors, int count) {
    for (int at = 0; at < width; at += kPanel) carry_to<Floats>(targets + at, factor, errors, count, at);
}

// A band of rows on its way through a factor.
template <class Format> struct FedBand {
    Row<Format, Floats> row;
    Floats* sums;
    Floats loss;

    void begin(const Job& job, int64_t first) {
        const Matrix& matrix = job.values;
        load_tile(matrix, Band<const uint8_t>(matrix.data, matrix.row_stride, first, matrix.rows), 0, matrix.columns, row.values);
        for (int b = 0; b < matrix.columns / job.block_size; ++b) row.begin_block(b);
        for (int k = 0; k < job.rank; ++k) sums[k] = Floats{};
        loss = Floats{};
    }

    // Takes the strip at `start`, or the whole row if that is one group. Returns where it has got to.
    int64_t advance(const Job& job, int64_t start) {
        const int64_t columns = job.values.columns;
        if constexpr (Format::group == 0) {
            if (job.block_size > job.strip) {
                loss = round_group(row, StripFactor<Floats*>{job.panels, job.vectors, job.gains, columns, job.strip, job.rank, sums}, 0);
                return columns;
            }
        }
        const int count = int(columns - start < job.strip ? columns - start : job.strip);
        Floats* own = row.errors + start;
        if (start) carry_all(own, count, {job.gains + start * job.rank, job.rank}, sums, job.rank);
        row.round_strip(job.panels + start * job.strip, job.strip, int(start), int(start) + count, loss);
        if (start + count < columns) carry_all(sums, job.rank, {job.vectors + start * kPanel, columns}, own, count);
        return start + count;
    }

    void finish(const Job& job, int64_t first) const {
        const int64_t row_blocks = job.values.columns / job.block_size;
        const Band<uint8_t> target(job.blocks, row_blocks * job.block_bytes, first, job.values.rows);
        for (int b = 0; b < row_blocks; ++b) {
            BandSink sink{target, int64_t(b) * job.block_bytes};
            pack_block(row, b, sink);
        }
        memcpy(job.losses + first, &loss, sizeof(float) * target.count);
    }
};

// So many rows take each strip in turn, while its part of the factor is in the cache.
constexpr int kRowsTogether = 64;

template <class Format> void encode_in_order(const Job& job) {
    const int64_t rows = job.values.rows, columns = job.values.columns, row_blocks = columns / job.block_size;
    const int most = job.rank ? int(((rows < kRowsTogether ? rows : kRowsTogether) + kLanes - 1) / kLanes) : 1;
    const Scratch<Floats> values(most * columns), errors(most * columns), spare(job.block_size), sums(most * job.rank);
    const Scratch<Words> codes(most * columns);
    const Scratch<Scales<Format, Floats>> scales(most * row_blocks);
    const Scratch<FedBand<Format>> bands(most);
    for (int i = 0; i < most; ++i) {
        bands.items[i].row = {job.block_size, job.order, job.pivots, job.importance, values.items + i * columns, errors.items + i * columns,
                              spare.items, codes.items + i * columns, scales.items + i * row_blocks, as_lattice(job.lattice), job.block_bytes};
        bands.items[i].sums = sums.items + i * job.rank;
    }
    for (int64_t first = 0; first < rows; first += most * kLanes) {
        int count = 0;
        for (; count < most && first + count * kLanes < rows; ++count) bands.items[count].begin(job, first + count * kLanes);
        for (int64_t start = 0, reached = 0; start < columns; start = reached) {
            for (int i = 0; i < count; ++i) reached = bands.items[i].advance(job, start);
        }
        for (int i = 0; i < count; ++i) bands.items[i].finish(job, first + i * kLanes);
    }
}

}  // namespace
