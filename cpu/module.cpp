// tensorroll_cli._native: the row formats' kernels, behind checks of their buffers. Every call releases the GIL.
#include "binding.h"

using namespace tensorroll;

namespace {

using Panels = std::optional<Dense<const float, 3>>;
using Table = Dense<const uint32_t, 1>;
using AnyMatrix = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const Build& build : usable_builds()) names.emplace_back(build.kernels.instruction_set);
    return names;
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
    module.def("scan", scan, "values"_a, "dtype"_a);
    bind_container(module);
    bind_operators(module);
}
