// The formats of compressed-tensors, a thread a row. The bytes are the cpu's with --fmad=false.
#include "memory.cuh"

#include "../kernels/scaled.h"

struct Job {
    Matrix source;
    const int32_t* order;
    const float *pivots, *panels;  // the panels are null without feedback
    float *values, *carried, *errors;  // like `codes`, [columns][rows], so that a warp's reads are neighbours
    uint32_t* codes;
    uint8_t* blocks;
    float* losses;
    int64_t levels, group, half, row_bytes;
};

KERNEL encode(const Job* job) {
    const int64_t row = thread_index(), rows = job->source.rows;
    if (row >= rows) return;
    const Factor factor{int(job->source.columns), job->order, job->panels, job->pivots, nullptr};
    const ScaledRow<float, Strided> state{
        {job->values + row, rows}, {job->carried + row, rows}, {job->errors + row, rows}, {job->codes + row, rows}};
    for (int column = 0; column < factor.columns; ++column) state.values[column] = job->source.at(row, column);
    BlockSink<FORMAT> sink{job->blocks + row * job->row_bytes};
    job->losses[row] = encode_scaled<float>(int(job->levels), state, factor, int(job->group), job->half != 0, sink);
}
