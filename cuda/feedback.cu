// Error feedback, over strips of positions so that only a strip of the factor is on the device at a time.
// The host calls begin, then carry and round_strip for each strip, then pack.
#include "memory.cuh"

#include "../kernels/feedback.h"

struct Rows {
    Matrix source;
    const int32_t* order;
    const float *pivots, *importance;
    float *values, *errors;  // like `codes`, [columns][rows], so that a warp's reads are neighbours
    uint32_t* codes;
    Scales<FORMAT, float>* scales;  // [rows][blocks]
    uint8_t* blocks;                // null to measure only
    float* losses;
};

// The host sets aside this much for each block's scales.
static_assert(sizeof(Scales<FORMAT, float>) <= FORMAT::size);

namespace {

// A thread has one row and one item of it: a block or a panel.
struct Share {
    int64_t row;
    int item;
    Factor factor;
    RowState<FORMAT, float, Strided> state;

    DEVICE_FN Share(const Rows& all, const float* panels = nullptr, int64_t first = 0)
        : row(thread_index() % all.source.rows), item(int(thread_index() / all.source.rows)),
          factor{int(all.source.columns), all.order, panels, all.pivots, all.importance, int(first)},
          state{{all.values + row, all.source.rows}, {all.errors + row, all.source.rows}, {all.codes + row, all.source.rows},
                all.scales + row * (all.source.columns / FORMAT::size)} {}
};

}  // namespace

// A thread a value.
KERNEL widen(const Rows* all) {
    const Share own(*all);
    if (own.item < own.factor.columns) own.state.values[own.item] = all->source.at(own.row, own.item);
    if (own.item == 0) all->losses[own.row] = 0;
}

// A thread a block.
KERNEL begin(const Rows* all) {
    const Share own(*all);
    if (own.item < own.factor.columns / FORMAT::size) begin_block(own.state, own.factor, own.item);
}

// A thread for each panel of the strip in each row. This is nearly all of the work that grows with columns squared.
KERNEL carry(const Rows* all, const float* panels, int64_t first, int64_t end) {
    const Share own(*all, panels, first);
    const int at = int(first) + own.item * kPanel;
    if (at < end) carry_errors<float>(own.state.errors, own.factor, 0, int(first), at);
}

// A thread a row.
KERNEL round_strip(const Rows* all, const float* panels, int64_t first, int64_t end) {
    const Share own(*all, panels, first);
    if (own.item == 0) round_positions(own.state, own.factor, int(end), all->losses[own.row]);
}

// A thread a block.
KERNEL pack(const Rows* all) {
    const Share own(*all);
    const int blocks = own.factor.columns / FORMAT::size;
    if (own.item >= blocks) return;
    BlockSink<FORMAT> sink{all->blocks + (own.row * blocks + own.item) * FORMAT::bytes};
    pack_block(own.state, own.item, sink);
}
