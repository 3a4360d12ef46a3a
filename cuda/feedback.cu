// Encoding with a thread a row, over runs of positions so that only a run's part of the factor is on the device at a time.
// The host calls widen and begin, then carry and round_strip for each run, then pack.
#include "memory.cuh"

#include "../kernels/block_feedback.h"
#include "../kernels/group_formats.h"

struct Rows {
    Matrix source;
    int64_t block_size, block_bytes;
    const float* importance;
    const int32_t* order;
    const float* pivots;
    float *values, *errors;  // like `codes` and `spare`, [columns][rows], so that a warp's reads are neighbours
    uint32_t* codes;
    float* spare;
    Scales<FORMAT, float>* scales;  // [rows][blocks]
    uint8_t* blocks;                // null to measure only
    float* losses;
    const Lattice* lattice;
};

// The host sets aside a byte a value for each block's scales, and no group is shorter than a panel.
static_assert(sizeof(Scales<FORMAT, float>) <= (FORMAT::size ? FORMAT::size : kPanel));

namespace {

// A thread has one row and one item of it: a value, a block or a panel.
struct Share {
    int64_t rows, index;
    int item, columns, blocks;
    Row<FORMAT, float, Strided> row;

    DEVICE_FN Share(const Rows& all)
        : rows(all.source.rows), index(thread_index() % rows), item(int(thread_index() / rows)),
          columns(int(all.source.columns)), blocks(columns / int(all.block_size)),
          row{int(all.block_size), all.order, all.pivots, all.importance, {all.values + index, rows},
              {all.errors + index, rows}, {all.spare + index, rows}, {all.codes + index, rows}, all.scales + index * blocks, all.lattice,
              int(all.block_bytes)} {}
};

}  // namespace

// A thread a value.
KERNEL widen(const Rows* all) {
    const Share own(*all);
    if (own.item < own.columns) own.row.values[own.item] = all->source.at(own.index, own.item);
    if (own.item == 0) all->losses[own.index] = 0;
}

// A thread a block.
KERNEL begin(const Rows* all) {
    const Share own(*all);
    if (own.item < own.blocks) own.row.begin_block(own.item);
}

// A thread for each panel of `targets` in each row. It adds `count` errors, or sums of them, through panels that are
// `length` long. This is nearly all of the work that grows faster than the weights.
KERNEL carry(const Rows* all, float* targets, int64_t width, const float* panels, int64_t length, float* errors, int64_t count) {
    const Share own(*all);
    const DenseFactor factor{panels, length};
    const Strided<float> to{targets + own.index, own.rows}, from{errors + own.index, own.rows};
    const int at = own.item * kPanel;
    if (at < width) carry_to<float>(to + at, factor, from, int(count), at);
}

// A thread a row.
KERNEL round_strip(const Rows* all, const float* panels, int64_t length, int64_t first, int64_t end) {
    const Share own(*all);
    if (own.item == 0) own.row.round_strip(panels, int(length), int(first), int(end), all->losses[own.index]);
}

// A thread a row, in place of the two above, where the row is one group and the factor is in strips.
template <class Format> DEVICE_FN float round_whole(const Row<Format, float, Strided>& row, StripFactor<Strided<float>> factor) {
    if constexpr (Format::group == 0) return round_group(row, factor, 0);
    else return 0;
}

KERNEL round_row(const Rows* all, const float* panels, const float* vectors, const float* gains, int64_t strip, int64_t rank, float* sums) {
    const Share own(*all);
    if (own.item == 0) all->losses[own.index] = round_whole(own.row, {panels, vectors, gains, own.columns, strip, rank, {sums + own.index, own.rows}});
}

// A thread a block.
KERNEL pack(const Rows* all) {
    const Share own(*all);
    if (own.item >= own.blocks) return;
    BlockSink<FORMAT> sink{all->blocks + (own.index * own.blocks + own.item) * all->block_bytes};
    pack_block(own.row, own.item, sink);
}
