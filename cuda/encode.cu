// Encoding, measuring and decoding. The bytes are the cpu's when this is compiled with --fmad=false.
#include "memory.cuh"

// A launch takes several matrices, one for each blockIdx.y.
struct Job {
    Matrix values;
    const float* importance;  // by column, or null
    uint8_t* blocks;          // null to measure only
    float* parts;             // [parts of a row][rows]: the loss of each block, or of each interleaved run of floats
    float* losses;            // by row
    const Lattice* lattice;
};

namespace {

struct BlockOfMatrix {
    const Matrix& matrix;
    int64_t row, column;
    template <int Count> LANE_FN Registers<Count> group(int first) const { return matrix.run<Count>(row, column + first); }
};

template <class Format> DEVICE_FN int64_t parts_of_row(const Matrix& values) {
    if constexpr (kIsFloat<Format>) return kPartials;
    else return values.columns / Format::size;
}

template <class Format, class Weights> DEVICE_FN float encode_part(const Job& job, Weights w, int64_t row, int64_t part) {
    const int64_t columns = job.values.columns;
    if constexpr (kIsFloat<Format>) {
        auto* out = reinterpret_cast<typename Format::Stored*>(job.blocks);
        float loss = 0;
        for (int64_t column = part; column < columns; column += kPartials) {
            const auto stored = cast_value<Format>(job.values.at(row, column), (w + column)[0], loss);
            if (out) out[row * columns + column] = stored;
        }
        return loss;
    } else {
        const int64_t column = part * Format::size, block = (row * columns + column) / Format::size;
        BlockSink<Format> sink{job.blocks ? job.blocks + block * Format::bytes : nullptr};
        return encode_block<float>(Format{}, job.lattice, BlockOfMatrix{job.values, row, column}, w + column, sink);
    }
}

template <class Format> DEVICE_FN void decode_run(const Lattice* lattice, const uint8_t* stored, int64_t count, int64_t first, float* values) {
    if constexpr (kIsFloat<Format>) {
        const auto* items = reinterpret_cast<const typename Format::Stored*>(stored);
        for (int64_t i = first; i < first + 16 && i < count; ++i) values[i] = Format::widen(uint32_t(items[i]));
    } else {
        decode_sixteen(Format{}, lattice, stored + first / Format::size * Format::bytes, int(first % Format::size), values + first);
    }
}

}  // namespace

// A thread a part.
KERNEL encode(const Job* jobs) {
    const Job job = jobs[blockIdx.y];
    const int64_t parts = parts_of_row<FORMAT>(job.values), row = thread_index() / parts, part = thread_index() % parts;
    if (row >= job.values.rows) return;
    job.parts[part * job.values.rows + row] = job.importance ? encode_part<FORMAT>(job, job.importance, row, part)
                                                             : encode_part<FORMAT>(job, Unweighted{}, row, part);
}

// A thread a row, which adds its parts in the cpu's order.
KERNEL sum_losses(const Job* jobs) {
    const Job job = jobs[blockIdx.y];
    const int64_t row = thread_index();
    if (row >= job.values.rows) return;
    float loss = 0;
    for (int64_t part = 0; part < parts_of_row<FORMAT>(job.values); ++part) loss += job.parts[part * job.values.rows + row];
    job.losses[row] = loss;
}

// A thread for each sixteen of the `count` values.
KERNEL decode(const Lattice* lattice, const uint8_t* stored, int64_t count, float* values) {
    if (16 * thread_index() < count) decode_run<FORMAT>(lattice, stored, count, 16 * thread_index(), values);
}
