// tensorroll_cli._native: picks an instruction set and checks buffers. Every call releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "kernels.h"

namespace nb = nanobind;
using namespace tensorroll;

namespace {

template <class Item, int Rank> using Dense = nb::ndarray<Item, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
using Panels = std::optional<Dense<const float, 3>>;
using Table = Dense<const uint32_t, 1>;
using AnyMatrix = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;

void require(bool holds, const char* rule) {
    if (!holds) throw std::invalid_argument(rule);
}

struct Build {
    const Kernels& kernels;
    const FormatTable& groups;
    Multiply* multiply;
    const RunKernels& runs;
};

// Fastest first.
std::vector<Build> usable_builds() {
    std::vector<Build> usable;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        usable.push_back({avx512, groups_avx512, multiply_avx512, runs_avx512});
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back({avx2, groups_avx2, multiply_avx2, runs_avx2});
#elif defined(__aarch64__)
    usable.push_back({neon, groups_neon, multiply_neon, runs_neon});
#endif
    usable.push_back({plain, groups_plain, multiply_plain, runs_plain});
    return usable;
}

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const Build& build : usable_builds()) names.emplace_back(build.kernels.instruction_set);
    return names;
}

Build find_build(const std::string& instruction_set) {
    for (const Build& build : usable_builds()) {
        if (instruction_set == build.kernels.instruction_set) return build;
    }
    throw std::invalid_argument("this processor does not run " + instruction_set);
}

// A group format is to have blocks of `group` values in so many `bytes`.
FormatKernels find_format(const std::string& instruction_set, const std::string& name, int group = 0, int bytes = 0) {
    const Build build = find_build(instruction_set);
    for (const FormatKernels& format : build.kernels.formats) {
        if (name == format.name) return format;
    }
    for (FormatKernels format : build.groups) {
        if (name != format.name) continue;
        require(group > 0 && group % 8 == 0 && group < 1 << 28, "a group format only encodes, in groups of whole words");
        const int64_t codes = int64_t(bytes) - format.block_bytes, bits = codes / (group / 8);
        require(bits >= format.least_bits && bits <= 8 && codes == bits * group / 8 && codes % 2 == 0, "a wrong number of bytes a group");
        format.block_size = group, format.block_bytes = bytes;
        return format;
    }
    throw std::invalid_argument("no kernel for " + name);
}

Dtype find_dtype(const std::string& name, size_t item_bytes) {
    require(name == "F32" || name == "F16" || name == "BF16", "values must be F32, F16 or BF16");
    require(item_bytes == (name == "F32" ? 4 : 2), "the array's items are not of the dtype named");
    return name == "F32" ? Dtype::F32 : name == "F16" ? Dtype::F16 : Dtype::BF16;
}

Matrix as_matrix(const AnyMatrix& values, const std::string& dtype) {
    const int64_t width = values.itemsize();
    return {static_cast<const uint8_t*>(values.data()), find_dtype(dtype, width), int64_t(values.shape(0)),
            int64_t(values.shape(1)), values.stride(0) * width, values.stride(1) * width};
}

void check_blocks(const FormatKernels& format, size_t rows, size_t columns, size_t block_bytes) {
    require(columns % format.block_size == 0, "rows must be whole blocks");
    require(block_bytes == rows * (columns / format.block_size) * format.block_bytes, "blocks and values differ in size");
}

void check_order(const Dense<const int32_t, 1>& order, int group) {
    std::vector<bool> seen(order.size());
    for (size_t i = 0; i < order.size(); ++i) {
        const size_t column = size_t(order(i));
        require(column < order.size() && !seen[column], "the order must name each column once");
        require(order(i) / group == order(i - i % group) / group, "the order must keep groups together");
        seen[column] = true;
    }
}

template <class Array> auto data_or_null(const std::optional<Array>& array, size_t size) {
    require(!array || array->size() == size, "the importance and the factor must have one item a column");
    return array ? array->data() : nullptr;
}

const void* checked_lattice(const FormatKernels& format, const Table& lattice) {
    require(lattice.nbytes() == size_t(format.lattice_bytes), "the lattice is not of the format's size");
    return lattice.data();
}

void encode(const std::string& instruction_set, const std::string& name, int block_size, int block_bytes, const Table& lattice,
            const AnyMatrix& values, const std::string& dtype, const std::optional<Dense<const float, 1>>& importance,
            const std::optional<Dense<const int32_t, 1>>& order, const std::optional<Dense<const float, 2>>& pivots,
            const Panels& panels, const Panels& vectors, const Panels& gains, const Dense<uint8_t, 2>& blocks, const Dense<float, 1>& losses) {
    const FormatKernels format = find_format(instruction_set, name, block_size, block_bytes);
    const size_t columns = values.shape(1);
    check_blocks(format, values.shape(0), columns, blocks.size());
    require(losses.size() == values.shape(0), "losses must have one item a row");
    const size_t strip = panels ? panels->shape(1) : columns, rank = gains ? gains->shape(1) : 0;
    const Job job{as_matrix(values, dtype), format.block_size, format.block_bytes, data_or_null(importance, columns),
                  data_or_null(order, columns), data_or_null(pivots, columns), data_or_null(panels, columns * strip),
                  data_or_null(vectors, columns * rank), data_or_null(gains, columns * rank), int(strip), int(rank),
                  blocks.data(), losses.data(), checked_lattice(format, lattice)};
    require(bool(vectors) == bool(gains) && rank % 8 == 0 && (gains || strip == columns), "strips need vectors and gains");
    const size_t group = format.least_bits && size_t(block_size) != columns ? block_size : 32;
    require(strip == columns || (strip && strip < columns && strip % group == 0), "a strip must be whole groups");
    if (format.least_bits) {
        require(order && pivots && columns < 1 << 30, "a group format needs an order and pivots");
        check_order(*order, block_size);
    } else if (order) {
        require(format.block_size > 1 && importance && pivots && panels, "error feedback needs blocks and a whole factor");
        check_order(*order, 16), check_order(*order, 32);
    }
    nb::gil_scoped_release released;
    format.encode(job);
}

void decode(const std::string& instruction_set, const std::string& name, const Table& lattice, const Dense<const uint8_t, 2>& blocks,
            const Dense<float, 2>& values) {
    const FormatKernels format = find_format(instruction_set, name);
    check_blocks(format, values.shape(0), values.shape(1), blocks.size());
    const void* table = checked_lattice(format, lattice);
    nb::gil_scoped_release released;
    format.decode(table, blocks.data(), values.size() / format.block_size, values.data());
}

void multiply(const std::string& instruction_set, const std::string& format, const Dense<const float, 2>& activations,
              const Dense<const uint8_t, 2>& blocks, const Dense<float, 2>& out) {
    const size_t m = activations.shape(0), n = blocks.shape(0), k = activations.shape(1);
    check_blocks(find_format(instruction_set, format), n, k, blocks.size());
    require(out.shape(0) == m && out.shape(1) == n, "the result must have a row an activation and a column a weight row");
    const Product product{activations.data(), blocks.data(), out.data(), int64_t(m), int64_t(n), int64_t(k)};
    nb::gil_scoped_release released;
    require(find_build(instruction_set).multiply(format.c_str(), product), "this format has no packed GEMM");
}

Levels as_levels(const Dense<const float, 1>& levels, bool trellis, size_t runs, size_t run_values, size_t stored_runs, size_t run_bytes) {
    require(runs == stored_runs && run_values == 256, "there must be 256 values for each stored run");
    require(run_bytes % (trellis ? 4 : 32) == 0 && run_bytes >= 64 && run_bytes <= 256, "a code takes 2 to 8 bits");
    require(levels.size() >= 4 && levels.size() <= 512 && (!trellis || levels.size() % 4 == 0), "a wrong number of levels");
    return {levels.data(), int(levels.size()), int(run_bytes), trellis};
}

void encode_runs(const std::string& instruction_set, const Dense<const float, 1>& levels, bool trellis,
                 const Dense<const float, 2>& values, const Dense<uint8_t, 2>& stored) {
    const Levels book = as_levels(levels, trellis, values.shape(0), values.shape(1), stored.shape(0), stored.shape(1));
    nb::gil_scoped_release released;
    find_build(instruction_set).runs.encode(book, values.data(), values.shape(0), stored.data());
}

void decode_runs(const std::string& instruction_set, const Dense<const float, 1>& levels, bool trellis,
                 const Dense<const uint8_t, 2>& stored, const Dense<float, 2>& values) {
    const Levels book = as_levels(levels, trellis, values.shape(0), values.shape(1), stored.shape(0), stored.shape(1));
    require(trellis || book.count == 1 << book.run_bytes / 32, "every code must have a level");
    nb::gil_scoped_release released;
    find_build(instruction_set).runs.decode(book, stored.data(), values.shape(0), values.data());
}

void apply_gates(const std::string& instruction_set, int qubits, const Dense<const float, 2>& turns, bool entangled,
                 bool inverse, const Dense<const float, 2>& values, const Dense<float, 2>& out) {
    require(qubits >= 1 && qubits <= 8 && values.shape(1) == size_t(1) << qubits, "a block is 2 to 256 amplitudes");
    require(out.size() == values.size() && (!turns.size() || turns.size() == size_t(4 * qubits)), "sizes differ");
    const Gates gates{turns.size() ? turns.data() : nullptr, qubits, entangled, inverse};
    nb::gil_scoped_release released;
    find_build(instruction_set).runs.apply_gates(gates, values.data(), values.shape(0), out.data());
}

std::tuple<float, int64_t, int64_t> scan(const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& values,
                                         const std::string& dtype) {
    const Dtype found = find_dtype(dtype, values.itemsize());
    nb::gil_scoped_release released;
    const Scan result = usable_builds()[0].kernels.scan(static_cast<const uint8_t*>(values.data()), found, values.size());
    return {result.largest, result.non_finite, result.zeros};
}

}  // namespace

NB_MODULE(_native, module) {
    using namespace nb::literals;
    module.def("instruction_sets", instruction_sets);
    module.def("encode", encode, "instruction_set"_a, "format"_a, "block_size"_a, "block_bytes"_a, "lattice"_a, "values"_a, "dtype"_a,
               "importance"_a.none(), "order"_a.none(), "pivots"_a.none(), "panels"_a.none(), "vectors"_a.none(), "gains"_a.none(),
               "blocks"_a.noconvert(), "losses"_a.noconvert());
    module.def("decode", decode, "instruction_set"_a, "format"_a, "lattice"_a, "blocks"_a, "values"_a.noconvert());
    module.def("multiply", multiply, "instruction_set"_a, "format"_a, "activations"_a, "blocks"_a, "out"_a.noconvert());
    module.def("encode_runs", encode_runs, "instruction_set"_a, "levels"_a, "trellis"_a, "values"_a, "stored"_a.noconvert());
    module.def("decode_runs", decode_runs, "instruction_set"_a, "levels"_a, "trellis"_a, "stored"_a, "values"_a.noconvert());
    module.def("apply_gates", apply_gates, "instruction_set"_a, "qubits"_a, "turns"_a, "entangled"_a, "inverse"_a, "values"_a,
               "out"_a.noconvert());
    module.def("scan", scan, "values"_a, "dtype"_a);
}
