// What the parts of tensorroll_cli._native share: picking an instruction set, and refusing a call.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "packed.h"
#include "planes.h"

namespace nb = nanobind;

namespace tensorroll {

template <class Item, int Rank> using Dense = nb::ndarray<Item, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;

inline void require(bool holds, const char* rule) {
    if (!holds) throw std::invalid_argument(rule);
}

struct Build {
    const Kernels& kernels;
    const FormatTable& groups;
    Multiply* multiply;
    const RunKernels& runs;
    const DenseKernels& dense;
    const PackedKernels& packed;
    const PlaneKernels& planes;
};

// Fastest first.
inline std::vector<Build> usable_builds() {
    std::vector<Build> usable;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        const PlaneKernels& planes = __builtin_cpu_supports("avx512vnni") ? planes_avx512 : planes_avx2;
        usable.push_back({avx512, groups_avx512, multiply_avx512, runs_avx512, dense_avx512, packed_avx512, planes});
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back({avx2, groups_avx2, multiply_avx2, runs_avx2, dense_avx2, packed_avx2, planes_avx2});
#elif defined(__aarch64__)
    usable.push_back({neon, groups_neon, multiply_neon, runs_neon, dense_neon, packed_neon, planes_neon});
#endif
    usable.push_back({plain, groups_plain, multiply_plain, runs_plain, dense_plain, packed_plain, planes_plain});
    return usable;
}

inline Build find_build(const std::string& instruction_set) {
    for (const Build& build : usable_builds()) {
        if (instruction_set == build.kernels.instruction_set) return build;
    }
    throw std::invalid_argument("this processor does not run " + instruction_set);
}

void bind_container(nb::module_& module);
void bind_operators(nb::module_& module);

}  // namespace tensorroll
