// The operators' part of tensorroll_cli._native. An operator copies what it is made from, and never changes.
#include <algorithm>

#include "binding.h"
#include "operators.h"

using namespace tensorroll;

namespace {

using Vector = Dense<const float, 1>;
using Places = Dense<const int32_t, 1>;
using Name = const std::string&;

constexpr int64_t kLongest = INT32_MAX;

// Tiles are laid out for one instruction set, so an operator keeps to it.
struct Handle {
    OperatorKernels kernels;
    Shared matrix;

    Handle with(Shared other) const { return {kernels, std::move(other)}; }
};

OperatorKernels kernels_of(Name instruction_set) {
    const Build build = find_build(instruction_set);
    return {build.packed, build.planes, build.runs, build.dense};
}

template <class Item> std::vector<Item> copy_of(const Dense<const Item, 1>& array) { return {array.data(), array.data() + array.size()}; }

template <class Item> void require_below(const Dense<const Item, 1>& places, int64_t end) {
    const auto inside = [&](Item place) { return place >= 0 && place < end; };
    if (!std::all_of(places.data(), places.data() + places.size(), inside)) throw std::out_of_range("an index lies outside the matrix");
}

void require_shape(int64_t rows, int64_t columns) {
    require(rows > 0 && columns > 0 && rows <= kLongest && columns <= kLongest, "a matrix has 1 to 2^31 - 1 rows and columns");
}

void require_same_set(const Handle& first, const Handle& second) {
    require(&first.kernels.packed == &second.kernels.packed, "the operators are of different instruction sets");
}

Handle from_runs(Name instruction_set, const Vector& levels, const Dense<const uint8_t, 2>& runs, int64_t rows, int64_t columns, int64_t stride, bool exact) {
    const size_t run_bytes = runs.shape(1), count = levels.size();
    require_shape(rows, columns);
    require_shape(rows, stride);
    require(columns <= stride && rows * stride <= int64_t(256 * runs.shape(0)), "the runs must hold every row");
    if (count) require(count % 4 == 0 && count <= 512 && run_bytes % 4 == 0 && run_bytes >= 64 && run_bytes <= 256, "this is no trellis");
    else require(run_bytes == 1024, "without levels, a run is 256 floats");
    const OperatorKernels kernels = kernels_of(instruction_set);
    const Levels book{levels.data(), int(count), int(run_bytes), true};
    nb::gil_scoped_release released;
    if (!exact && suits_planes(book, stride)) return {kernels, in_planes(kernels.planes, book, runs.data(), rows, columns, stride)};
    return {kernels, tiled(kernels.packed.lanes, book, runs.data(), runs.size(), rows, columns, stride)};
}

Handle from_scales(Name instruction_set, const Vector& scales) {
    require_shape(scales.size(), scales.size());
    return {kernels_of(instruction_set), diagonal(copy_of(scales))};
}

Handle from_places(Name instruction_set, int64_t rows, const Places& places) {
    require_shape(rows, places.size());
    require_below(places, rows);
    return {kernels_of(instruction_set), placing(rows, copy_of(places))};
}

Handle from_entries(Name instruction_set, int64_t rows, int64_t columns, const Places& at_rows, const Places& at_columns, const Vector& values) {
    require_shape(rows, columns);
    require(at_rows.size() == values.size() && at_columns.size() == values.size(), "sizes differ");
    require_below(at_rows, rows);
    require_below(at_columns, columns);
    return {kernels_of(instruction_set), sparse(rows, columns, copy_of(at_rows), copy_of(at_columns), copy_of(values))};
}

Handle from_gates(Name instruction_set, int64_t size, int qubits, const Vector& turns, bool entangled) {
    require_shape(size, size);
    require(qubits >= 1 && qubits <= 8 && size % (1 << qubits) == 0, "the size must be whole blocks of 2 to 256 amplitudes");
    require(!turns.size() || turns.size() == size_t(4 * qubits), "each qubit has a turn, or none has");
    return {kernels_of(instruction_set), circuits(size, qubits, copy_of(turns), entangled)};
}

Handle repeat(const Handle& block, int64_t count) {
    require(block.matrix->rows == block.matrix->columns, "the block must be square");
    require(count > 0 && count <= kLongest / block.matrix->rows, "a wrong number of blocks");
    return block.with(repeated(block.matrix, count));
}

Handle chain(const Handle& left, const Handle& right) {
    require_same_set(left, right);
    require(left.matrix->columns == right.matrix->rows, "sizes differ");
    return left.with(product_of(left.matrix, right.matrix));
}

Handle add(const Handle& first, const Handle& second) {
    require_same_set(first, second);
    require(first.matrix->rows == second.matrix->rows && first.matrix->columns == second.matrix->columns, "sizes differ");
    return first.with(sum_of(first.matrix, second.matrix));
}

Handle one_above_another(const std::vector<Handle>& parts) {
    require(!parts.empty(), "there must be a part");
    int64_t rows = 0;
    for (const Handle& part : parts) rows += part.matrix->rows;
    require_shape(rows, parts[0].matrix->columns);
    std::optional<Handle> whole;
    int32_t first = 0;
    for (const Handle& part : parts) {
        std::vector<int32_t> places(part.matrix->rows);
        for (int32_t& place : places) place = first++;
        const Handle term = part.with(product_of(placing(rows, std::move(places)), part.matrix));
        whole.emplace(whole ? add(*whole, term) : term);
    }
    return *whole;
}

void multiply(const Handle& handle, const Dense<const float, 2>& in, const Dense<float, 2>& out, int threads, bool exact) {
    const Operator& matrix = *handle.matrix;
    require(int64_t(in.shape(1)) == matrix.columns, "the vectors must be as long as the matrix's rows");
    require(int64_t(out.shape(1)) == matrix.rows && out.shape(0) == in.shape(0), "sizes differ");
    require(threads > 0 && in.shape(0) <= size_t(kLongest), "a wrong number of threads or vectors");
    nb::gil_scoped_release released;
    multiply_vectors(handle.kernels, matrix, in.data(), in.shape(0), out.data(), threads, exact);
}

void look_up(const Handle& handle, const Dense<const int64_t, 1>& rows, const Dense<float, 2>& out, int threads) {
    require(int64_t(out.shape(1)) == handle.matrix->columns && out.shape(0) == rows.size(), "sizes differ");
    require(threads > 0 && rows.size() <= size_t(kLongest), "a wrong number of threads or rows");
    require_below(rows, handle.matrix->rows);
    nb::gil_scoped_release released;
    look_up_rows(handle.kernels, *handle.matrix, rows.data(), rows.size(), out.data(), threads);
}

}  // namespace

void tensorroll::bind_operators(nb::module_& module) {
    using namespace nb::literals;
    nb::class_<Handle>(module, "Operator")
        .def_static("from_runs", from_runs)
        .def_static("from_scales", from_scales)
        .def_static("from_places", from_places)
        .def_static("from_entries", from_entries)
        .def_static("from_gates", from_gates)
        .def_static("one_above_another", one_above_another)
        .def_prop_ro("rows", [](const Handle& handle) { return handle.matrix->rows; })
        .def_prop_ro("columns", [](const Handle& handle) { return handle.matrix->columns; })
        .def_prop_ro("bytes", [](const Handle& handle) { return handle.matrix->bytes; })
        .def("transposed", [](const Handle& handle) { return handle.with(transpose_of(handle.matrix)); })
        .def("repeated", repeat)
        .def("__matmul__", chain)
        .def("__add__", add)
        .def("multiply", multiply, "vectors"_a, "out"_a.noconvert(), "threads"_a, "exact"_a = false)
        .def("look_up", look_up, "rows"_a, "out"_a.noconvert(), "threads"_a);
}
