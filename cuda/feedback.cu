// Encoding with a team of threads a row. The host calls widen and begin; then round_run and carry for each run of
// positions, or round_groups and sum_losses where no errors are fed back; then pack.
#include "team.cuh"

#include "../kernels/block_feedback.h"
#include "../kernels/group_formats.h"

struct Rows {
    Matrix source;
    int64_t block_size, block_bytes, team;
    const float* importance;
    const int32_t* order;
    const float* pivots;
    float *values, *errors;  // like `codes`, [columns][rows], so that a warp's reads are neighbours
    uint32_t* codes;
    float* spare;                   // [block_size][threads]
    Scales<FORMAT, float>* scales;  // [rows][blocks]
    uint8_t* blocks;                // null to measure only
    float* losses;
    const Lattice* lattice;
};

// The host sets aside a byte a value for each block's scales, and no group is shorter than a panel.
static_assert(sizeof(Scales<FORMAT, float>) <= (FORMAT::size ? FORMAT::size : kPanel));

namespace {

// A team has one row and one of its `items`: a panel, a block or all of it.
struct Share {
    int64_t rows, index, threads;
    int item, columns, blocks;
    bool idle;
    Row<FORMAT, float, Strided> row;

    DEVICE_FN Share(const Rows& all, int64_t items, int64_t team = 1)
        : rows(all.source.rows), index(thread_index() / team % rows), threads(rows * items * team), item(int(thread_index() / team / rows)),
          columns(int(all.source.columns)), blocks(columns / int(all.block_size)), idle(item >= items),
          row{int(all.block_size), all.order, all.pivots, all.importance, {all.values + index, rows}, {all.errors + index, rows},
              {all.spare + thread_index(), threads}, {all.codes + index, rows}, all.scales + index * blocks, all.lattice,
              int(all.block_bytes), WarpTeam(int(team))} {}
};

DEVICE_FN int64_t blocks_of(const Rows* all) { return all->source.columns / all->block_size; }

template <class Format, class Factor> DEVICE_FN float round_if_grouped(const Row<Format, float, Strided>& row, Factor factor, int start) {
    if constexpr (Format::group == 0) return round_group(row, factor, start);
    else return 0;
}

// A block of threads takes so many rows and as many targets, and a thread four rows of one panel.
constexpr int kTile = 64, kDepth = 32, kOwnRows = 4;

}  // namespace

// A thread a panel.
KERNEL widen(const Rows* all) {
    const Share own(*all, all->source.columns / kPanel);
    if (own.idle) return;
    const Registers<kPanel> x = all->source.run<kPanel>(own.index, own.item * kPanel);
    LANE_UNROLL
    for (int i = 0; i < kPanel; ++i) own.row.values[own.item * kPanel + i] = x[i];
}

// A thread a block.
KERNEL begin(const Rows* all) {
    const Share own(*all, blocks_of(all));
    if (own.idle) return;
    own.row.begin_block(own.item);
    if (own.item == 0) all->losses[own.index] = 0;
}

// The matrix product that is nearly all of the work that grows faster than the weights:
//     targets[width][rows] += transpose(U[count][width]) times errors[count][rows],
// where U lies in panels that are `length` long. Each sum takes its terms in the cpu's order. blockIdx.y is a tile of targets.
KERNEL carry(float* targets, int64_t width, int64_t rows, const float* panels, int64_t length, const float* errors, int64_t count) {
    __shared__ Quad error_tile[kDepth][kTile / 4], factor_tile[kDepth][kTile / 4];
    const int64_t first_row = int64_t(blockIdx.x) * kTile, first_target = int64_t(blockIdx.y) * kTile;
    const int across = threadIdx.x % (kTile / kOwnRows), panel = threadIdx.x / (kTile / kOwnRows);
    const int64_t row = first_row + across * kOwnRows, target = first_target + panel * kPanel;
    float sums[kPanel][kOwnRows];
    const auto each_own = [&](auto visit) {
        LANE_UNROLL
        for (int i = 0; i < kPanel * kOwnRows; ++i) {
            const int j = i / kOwnRows, r = i % kOwnRows;
            if (target < width && row + r < rows) visit(sums[j][r], targets[(target + j) * rows + row + r]);
        }
    };
    LANE_UNROLL
    for (int i = 0; i < kPanel * kOwnRows; ++i) sums[i / kOwnRows][i % kOwnRows] = 0;
    each_own([](float& sum, float& stored) { sum = stored; });

    for (int64_t first = 0; first < count; first += kDepth) {
        const int depth = int(count - first < kDepth ? count - first : kDepth);
        for (int at = threadIdx.x; at < depth * kTile; at += blockDim.x) {
            const int k = at / kTile, i = at % kTile;
            const float error = first_row + i < rows ? errors[(first + k) * rows + first_row + i] : 0;
            const float u = first_target + i < width ? panels[((first_target + i) / kPanel * length + first + k) * kPanel + i % kPanel] : 0;
            error_tile[k][i / 4].words[i % 4] = bits_of(error), factor_tile[k][i / 4].words[i % 4] = bits_of(u);
        }
        __syncthreads();
#pragma unroll 8
        for (int k = 0; k < depth; ++k) {
            const Quad e = error_tile[k][across], u[2] = {factor_tile[k][2 * panel], factor_tile[k][2 * panel + 1]};
            LANE_UNROLL
            for (int i = 0; i < kPanel * kOwnRows; ++i) {
                const int j = i / kOwnRows, r = i % kOwnRows;
                sums[j][r] = multiply_add(from_bits(e.words[r]), from_bits(u[j / 4].words[j % 4]), sums[j][r]);
            }
        }
        __syncthreads();
    }
    each_own([](float& sum, float& stored) { stored = sum; });
}

// A team a row. `panels` start at U[first][first].
KERNEL round_run(const Rows* all, const float* panels, int64_t length, int64_t first, int64_t end) {
    const Share own(*all, 1, all->team);
    if (own.idle) return;
    float loss = own.row.team.leads() ? all->losses[own.index] : 0;
    own.row.round(DenseFactor{panels, length}, int(first), int(end), loss);
    if (own.row.team.leads()) all->losses[own.index] = loss;
}

// A team a row, in place of the two above, where the row is one group and the factor is in strips. `sums` is [rank][threads].
KERNEL round_row(const Rows* all, const float* panels, const float* vectors, const float* gains, int64_t strip, int64_t rank, float* sums) {
    const Share own(*all, 1, all->team);
    if (own.idle) return;
    const StripFactor<Strided<float>> factor{panels, vectors, gains, own.columns, strip, rank, {sums + thread_index(), own.threads}};
    const float loss = round_if_grouped(own.row, factor, 0);
    if (own.row.team.leads()) all->losses[own.index] = loss;
}

// A team a group, for a group format without a factor. The group's loss takes the place of its first error.
KERNEL round_groups(const Rows* all) {
    const Share own(*all, blocks_of(all), all->team);
    if (own.idle) return;
    const int start = own.item * own.row.block_size;
    const float loss = round_if_grouped(own.row, IdentityFactor{}, start);
    if (own.row.team.leads()) own.row.errors[start] = loss;
}

// A thread a row, which adds those in the cpu's order.
KERNEL sum_losses(const Rows* all) {
    const Share own(*all, 1);
    if (own.idle) return;
    float loss = 0;
    for (int start = 0; start < own.columns; start += own.row.block_size) loss += own.row.errors[start];
    all->losses[own.index] = loss;
}

// A thread a block.
KERNEL pack(const Rows* all) {
    const Share own(*all, blocks_of(all));
    if (own.idle) return;
    BlockSink<FORMAT> sink{all->blocks + (own.index * own.blocks + own.item) * all->block_bytes};
    pack_block(own.row, own.item, sink);
}
