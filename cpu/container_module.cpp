// The roll container's part of tensorroll_cli._native. Every call checks its buffers and releases the GIL.
#include "binding.h"

using namespace tensorroll;

namespace {

using Vector = Dense<const float, 1>;
using Rows = Dense<const float, 2>;
template <class Item> using Strided = nb::ndarray<Item, nb::ndim<2>, nb::device::cpu>;

template <class Stored> Levels as_levels(const Vector& levels, bool trellis, size_t values, const Stored& stored) {
    const size_t run_bytes = stored.shape(1), count = levels.size();
    require(values == 256 * stored.shape(0), "there must be 256 values for each stored run");
    require(run_bytes % (trellis ? 4 : 32) == 0 && run_bytes >= 64 && run_bytes <= 256, "a code takes 2 to 8 bits");
    require(count >= 4 && count <= 512 && (!trellis || count % 4 == 0), "a wrong number of levels");
    return {levels.data(), int(count), int(run_bytes), trellis};
}

// Any bytes may come to be decoded, so every code must have a level. What was just encoded needs no such check.
void decode_runs(const std::string& instruction_set, const Vector& levels, bool trellis, const Dense<const uint8_t, 2>& stored,
                 const Dense<float, 2>& values) {
    const Levels book = as_levels(levels, trellis, values.size(), stored);
    require(trellis || book.count == 1 << book.run_bytes / 32, "every code must have a level");
    nb::gil_scoped_release released;
    find_build(instruction_set).runs.decode(book, stored.data(), stored.shape(0), values.data());
}

void encode_runs(const std::string& instruction_set, const Vector& levels, bool trellis, const Rows& values, const Dense<uint8_t, 2>& stored) {
    const Levels book = as_levels(levels, trellis, values.size(), stored);
    nb::gil_scoped_release released;
    find_build(instruction_set).runs.encode(book, values.data(), stored.shape(0), stored.data());
}

void feed_back_runs(const std::string& instruction_set, const Vector& levels, bool trellis, const Rows& columns, const Rows& scales,
                    const Dense<const float, 3>& panels, const Dense<uint8_t, 2>& stored) {
    const Levels book = as_levels(levels, trellis, columns.size(), stored);
    const size_t count = columns.shape(0), length = columns.shape(1);
    require(trellis || book.count <= 1 << book.run_bytes / 32, "every level must have a code");
    require(count % 8 == 0 && length % 32 == 0, "eight columns must make whole runs");
    require(scales.size() == columns.size() && panels.size() == count * count, "the scales and the factor must suit the columns");
    nb::gil_scoped_release released;
    find_build(instruction_set).runs.feed_back(book, {columns.data(), scales.data(), panels.data(), int64_t(count), int64_t(length)}, stored.data());
}

void piece_errors(const std::string& instruction_set, const Vector& levels, const Rows& pieces, const Vector& scales, const Dense<float, 1>& errors) {
    require(levels.size() >= 4 && levels.size() <= 512, "a wrong number of levels");
    require(pieces.shape(1) == 32 && scales.size() == pieces.shape(0) && errors.size() == scales.size(), "a piece has 32 values, a scale and an error");
    const Levels book{levels.data(), int(levels.size()), 0, false};
    nb::gil_scoped_release released;
    find_build(instruction_set).runs.piece_errors(book, pieces.data(), scales.data(), errors.size(), errors.data());
}

void apply_gates(const std::string& instruction_set, int qubits, const Rows& turns, bool entangled, bool inverse, const Rows& values,
                 const Dense<float, 2>& out) {
    require(qubits >= 1 && qubits <= 8 && values.shape(1) == size_t(1) << qubits, "a block is 2 to 256 amplitudes");
    require(out.size() == values.size() && (!turns.size() || turns.size() == size_t(4 * qubits)), "sizes differ");
    const Gates gates{turns.size() ? turns.data() : nullptr, qubits, entangled, inverse};
    nb::gil_scoped_release released;
    find_build(instruction_set).runs.apply_gates(gates, values.data(), values.shape(0), out.data());
}

template <class Array> View view_of(const Array& array) {
    return {array.data(), int64_t(array.shape(0)), int64_t(array.shape(1)), array.stride(0), array.stride(1)};
}

template <class Array> View rows_of(const Array& array) {
    require(array.shape(1) < 2 || !array.size() || array.stride(1) == 1, "the rows must be contiguous");
    return view_of(array);
}

void add_product(const std::string& instruction_set, const Strided<const float>& left, const Rows& right, const Dense<float, 2>& out) {
    require(left.shape(1) == right.shape(0) && out.shape(0) == left.shape(0) && out.shape(1) == right.shape(1), "sizes differ");
    nb::gil_scoped_release released;
    find_build(instruction_set).dense.add_product(view_of(left), view_of(right), out.data());
}

void transpose(const std::string& instruction_set, const Strided<const float>& matrix, const Strided<float>& out) {
    require(out.shape(0) == matrix.shape(1) && out.shape(1) == matrix.shape(0), "sizes differ");
    const View from = rows_of(matrix), to = rows_of(out);
    nb::gil_scoped_release released;
    find_build(instruction_set).dense.transpose(from, out.data(), to.row_stride);
}

void sum_squares(const std::string& instruction_set, const Rows& matrix, bool along_rows, const std::optional<Vector>& weights, const Dense<double, 1>& sums) {
    require(sums.size() == matrix.shape(!along_rows) && (!weights || weights->size() == matrix.shape(along_rows)), "sizes differ");
    const DenseKernels& dense = find_build(instruction_set).dense;
    nb::gil_scoped_release released;
    (along_rows ? dense.row_squares : dense.column_squares)(view_of(matrix), weights ? weights->data() : nullptr, sums.data());
}

void narrow(const std::string& instruction_set, const Vector& values, bool to_bf16, const Dense<uint16_t, 1>& out) {
    require(out.size() == values.size(), "sizes differ");
    nb::gil_scoped_release released;
    find_build(instruction_set).dense.narrow(values.data(), values.size(), to_bf16 ? Dtype::BF16 : Dtype::F16, out.data());
}

}  // namespace

void tensorroll::bind_container(nb::module_& module) {
    using namespace nb::literals;
    module.def("encode_runs", encode_runs, "instruction_set"_a, "levels"_a, "trellis"_a, "values"_a, "stored"_a.noconvert());
    module.def("decode_runs", decode_runs, "instruction_set"_a, "levels"_a, "trellis"_a, "stored"_a, "values"_a.noconvert());
    module.def("feed_back_runs", feed_back_runs, "instruction_set"_a, "levels"_a, "trellis"_a, "columns"_a, "scales"_a, "panels"_a,
               "stored"_a.noconvert());
    module.def("piece_errors", piece_errors, "instruction_set"_a, "levels"_a, "pieces"_a, "scales"_a, "errors"_a.noconvert());
    module.def("apply_gates", apply_gates, "instruction_set"_a, "qubits"_a, "turns"_a, "entangled"_a, "inverse"_a, "values"_a,
               "out"_a.noconvert());
    module.def("add_product", add_product, "instruction_set"_a, "left"_a, "right"_a, "out"_a.noconvert());
    module.def("transpose", transpose, "instruction_set"_a, "matrix"_a, "out"_a.noconvert());
    module.def("narrow", narrow, "instruction_set"_a, "values"_a, "to_bf16"_a, "out"_a.noconvert());
    module.def("sum_squares", sum_squares, "instruction_set"_a, "matrix"_a, "along_rows"_a, "weights"_a.none(), "sums"_a.noconvert());
}
