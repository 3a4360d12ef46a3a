// The group formats. Compiled once an instruction set, named by TENSORROLL_SET.
#include "in_order.h"

#include "../kernels/group_formats.h"

namespace {

#define GROUP(Format) {#Format, 0, Format::bytes, Format::least_bits, 0, encode_in_order<Format>, nullptr},
const tensorroll::FormatKernels formats[] = {TENSORROLL_GROUP_FORMATS(GROUP)};

}  // namespace

const tensorroll::FormatTable tensorroll::OF_THIS_SET(groups_){formats, sizeof formats / sizeof *formats};
