// Encodes a matrix from standard input in every block and float format, with the kernels named by TENSORROLL_SET.
// Input: 21 x 512 F32 values, then 512 importances, then each lattice in turn. Output: for each format, and for each of four ways
// of reading that input, the blocks and the losses.
#include <stdio.h>

#include "../../../cpu/kernels.h"

using namespace tensorroll;

int main() {
    constexpr int rows = 21, columns = 512;
    static float input[rows + 1][columns], losses[rows];
    static uint8_t blocks[rows * columns * 4];
    static uint32_t lattice[1 << 14];
    if (fread(input, sizeof input, 1, stdin) != 1) return 1;
    const auto* data = reinterpret_cast<const uint8_t*>(input);
    const Matrix ways[] = {{data, Dtype::F32, rows, columns, 4 * columns, 4},
                           {data, Dtype::F32, rows, columns, 4, 4 * rows},
                           {data, Dtype::BF16, rows, columns, 2 * columns, 2},
                           {data, Dtype::F16, rows, columns, 2, 2 * rows}};
    for (const FormatKernels& format : TENSORROLL_SET.formats) {
        printf("%s\n", format.name);
        if (format.lattice_bytes && fread(lattice, format.lattice_bytes, 1, stdin) != 1) return 1;
        // Emulated, a search of a lattice is slow, and the other ways only read the values differently.
        for (int way = 0; way < (format.lattice_bytes ? 2 : 4); ++way) {
            const float* importance = way % 2 ? input[rows] : nullptr;
            format.encode({ways[way], format.block_size, format.block_bytes, importance, nullptr, nullptr, nullptr, nullptr, nullptr, 0, 0, blocks, losses, lattice});
            fwrite(blocks, format.block_bytes, rows * columns / format.block_size, stdout);
            fwrite(losses, sizeof losses, 1, stdout);
        }
    }
}
