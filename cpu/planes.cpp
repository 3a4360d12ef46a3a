// Products of planes with activations that are rounded to bytes. Compiled once an instruction set.
#include "plane_coding.h"

namespace {

constexpr int kGroupWords = kGroup / 4;

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// The inputs or the outputs of a product, in groups.
struct Features {
    bool are_lines;
    int64_t count, groups, strand_length;

    Features(const Planes& planes, bool are_lines)
        : are_lines(are_lines),
          count(are_lines ? planes.lines : planes.used_length),
          groups(are_lines ? (planes.lines + kGroup - 1) / kGroup : planes.blocks),
          strand_length(planes.length / kStrands) {}

    // Padding gives `count` or more.
    VECTOR_FN int64_t at(int64_t group, int member) const {
        return are_lines ? group * kGroup + member : member % kStrands * strand_length + group * kSteps + member / kStrands;
    }
};

// Sizes are compared as integers, so that a NaN wins and spoils the scale.
VECTOR_FN Sums size_bits(Reals values) { return (Sums)values & 0x7FFFFFFF; }
VECTOR_FN Sums larger(Sums a, Sums b) { return a > b ? a : b; }

// The scale of zeros is zero, and any other has an inverse.
struct Rounding {
    Reals scales, inverses;

    VECTOR_FN explicit Rounding(Sums peak_bits) {
        const Reals peaks = (Reals)larger(peak_bits, size_bits(Reals{} + 1e-35f));
        scales = peak_bits == 0 ? Reals{} : peaks / float(kLargestByte);
        inverses = float(kLargestByte) / peaks;
    }

    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    VECTOR_FN Fours bytes_of(Reals values) const { return (Fours)(values * inverses + 12582912.0f) & 255; }
};

VECTOR_FN void interleave_strands(const float* __restrict__ first, int64_t strand_length, float* __restrict__ values) {
    LANE_ROLLED
    for (int step = 0; step < kSteps; ++step) {
        for (int strand = 0; strand < kStrands; ++strand) values[kStrands * step + strand] = first[strand * strand_length + step];
    }
}

void round_vector(const Features& inputs, const PlaneProduct& product) {
    typedef uint8_t Narrow __attribute__((vector_size(kSums)));
    for (int64_t group = 0; group < inputs.groups; ++group) {
        float values[kGroup];
        if (inputs.at(group, kGroup - 1) >= inputs.count) {
            for (int i = 0; i < kGroup; ++i) values[i] = inputs.at(group, i) < inputs.count ? product.in[inputs.at(group, i)] : 0;
        } else if (inputs.are_lines) {
            memcpy(values, product.in + inputs.at(group, 0), sizeof values);
        } else {
            interleave_strands(product.in + inputs.at(group, 0), inputs.strand_length, values);
        }
        Sums peaks{};
        for (int i = 0; i < kGroup; i += kSums) peaks = larger(peaks, size_bits(loaded<Reals>(values + i)));
        int32_t peak = 0;
        for (int i = 0; i < kSums; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
        const Rounding rounding(Sums{} + peak);
        product.scales[group] = rounding.scales[0];
        for (int i = 0; i < kGroup; i += kSums) {
            const Narrow bytes = __builtin_convertvector(rounding.bytes_of(loaded<Reals>(values + i)), Narrow);
            memcpy(product.codes + group * kGroupWords + i / 4, &bytes, sizeof bytes);
        }
    }
}

void round_many(const Features& inputs, const PlaneProduct& product) {
    const int64_t width = product.width;
    for (int64_t group = 0; group < inputs.groups; ++group) {
        for (int64_t at = 0; at < width; at += kSums) {
            Reals values[kGroup];
            Sums peaks{};
            for (int i = 0; i < kGroup; ++i) {
                const int64_t input = inputs.at(group, i);
                values[i] = input < inputs.count ? loaded<Reals>(product.in + input * width + at) : Reals{};
                peaks = larger(peaks, size_bits(values[i]));
            }
            const Rounding rounding(peaks);
            memcpy(product.scales + group * width + at, &rounding.scales, sizeof(Reals));
            for (int word = 0; word < kGroupWords; ++word) {
                Fours codes{};
                for (int i = 0; i < 4; ++i) codes |= rounding.bytes_of(values[4 * word + i]) << 8 * i;
                memcpy(product.codes + (group * kGroupWords + word) * width + at, &codes, sizeof codes);
            }
        }
    }
}

void round_inputs(const Planes& planes, const PlaneProduct& product) {
    (product.width == 1 ? round_vector : round_many)(Features(planes, product.transposed), product);
}

// One vector, with an input for each line. A step has its own sums, whose quads are added at the end.
template <int Bits> void add_across_lines(const Planes& planes, const PlaneProduct& product, int64_t first_block, int64_t end_block) {
    const Decoder<Bits> decoder(planes.byte_levels);
    const Features outputs(planes, false);
    const Bytes phases = phases_of(planes);
    for (int64_t index = first_block; index < end_block; ++index) {
        const Block block(planes, phases, index);
        Reals totals[kSteps] = {};
        for (int64_t first = 0; first < planes.bands; first += kBandsOfGroup) {
            Sums sums[kSteps] = {};
            const int64_t end = least(first + kBandsOfGroup, planes.bands);
            LANE_ROLLED
            for (int64_t band = first; band < end; ++band) {
                const Factor factor(word_for_each_quad(product.codes + band * kQuads));
                decoder.decode(block, band, [&](int step, Bytes weights) { sums[step] = factor.dot(sums[step], weights); });
            }
            const float scale = product.scales[first / kBandsOfGroup];
            LANE_UNROLL
            for (int step = 0; step < kSteps; ++step) totals[step] += to_reals(sums[step]) * scale;
        }
        typedef float Quad __attribute__((vector_size(16)));
        Quad quads[kSteps][kQuads];
        memcpy(quads, totals, sizeof totals);
        for (int step = 0; step < kSteps; ++step) {
            for (int quad = 1; quad < kQuads; ++quad) quads[step][0] += quads[step][quad];
            for (int strand = 0; strand < kStrands; ++strand) {
                const int64_t output = outputs.at(index, kStrands * step + strand);
                if (output < outputs.count) product.out[output] += quads[step][0][strand] * planes.unit;
            }
        }
    }
}

// One vector, with an output for each line.
template <int Bits> void add_along_lines(const Planes& planes, const PlaneProduct& product, int64_t first_group, int64_t end_group) {
    constexpr int kBandsAtOnce = 2048 / kBandLines;  // their totals stay in the first cache
    const Decoder<Bits> decoder(planes.byte_levels);
    const Bytes phases = phases_of(planes);
    const int64_t end_band = least(end_group * kBandsOfGroup, planes.bands);
    for (int64_t first = first_group * kBandsOfGroup; first < end_band; first += kBandsAtOnce) {
        const int64_t bands = least(kBandsAtOnce, end_band - first);
        Reals totals[kBandsAtOnce];
        memset(totals, 0, bands * sizeof(Reals));
        for (int64_t index = 0; index < planes.blocks; ++index) {
            const Block block(planes, phases, index);
            const float scale = product.scales[index];
            Factor factors[kSteps];
            for (int step = 0; step < kSteps; ++step) factors[step] = Factor((Bytes)(Fours{} + product.codes[index * kGroupWords + step]));
            for (int64_t band = 0; band < bands; ++band) {
                Sums sums{};
                decoder.decode(block, first + band, [&](int step, Bytes weights) { sums = factors[step].dot(sums, turned(weights)); });
                totals[band] += to_reals(sums) * scale;
            }
        }
        const int64_t lines = least(bands * kBandLines, planes.lines - first * kBandLines);
        const float* sums = reinterpret_cast<const float*>(totals);
        for (int64_t line = 0; line < lines; ++line) product.out[first * kBandLines + line] += sums[line] * planes.unit;
    }
}

// The bytes between a group of inputs and a group of outputs. A word has those of four inputs.
struct Square {
    uint32_t words[kGroupWords][kGroup];

    int8_t at(int input, int output) const { return int8_t(words[input / 4][output] >> 8 * (input % 4)); }
};

class Squares {
public:
    Squares(const Planes& planes, const int8_t (&table)[2][kMostRadix], bool transposed)
        : planes_(planes), table_(table), phases_(phases_of(planes)), transposed_(transposed) {}

    // Where the lines have run out, the square keeps earlier bytes.
    LANE_APART const Square& between(int64_t input_group, int64_t output_group) {
        const Block block(planes_, phases_, transposed_ ? output_group : input_group);
        const int64_t first = (transposed_ ? input_group : output_group) * kBandsOfGroup;
        const int bands = int(least(kBandsOfGroup, planes_.bands - first));
        with_digit_bits(planes_.digit_bits, [&](auto bits) {
            const Decoder<bits> decoder(table_);
            LANE_ROLLED
            for (int band = 0; band < bands; ++band) {
                decoder.decode(block, first + band, [&](int step, Bytes weights) { put(band, step, weights); });
            }
        });
        return square_;
    }

private:
    VECTOR_FN void put(int band, int step, Bytes weights) {
        if (transposed_) {
            const uint8_t* quads = reinterpret_cast<const uint8_t*>(&weights);
            for (int quad = 0; quad < kQuads; ++quad) memcpy(square_.words[band * kQuads + quad] + kStrands * step, quads + 16 * quad, 16);
        } else {
            weights = turned(weights);
            memcpy(square_.words[step] + band * kBandLines, &weights, sizeof weights);
        }
    }

    const Planes& planes_;
    const int8_t (&table_)[2][kMostRadix];
    const Bytes phases_;
    const bool transposed_;
    Square square_{};
};

VECTOR_FN void add_square(const Square& square, const uint32_t* codes, int64_t width, Reals scales, Reals* totals) {
    constexpr int kOutputs = 8;  // their sums stay in registers
    for (int first = 0; first < kGroup; first += kOutputs) {
        Sums sums[kOutputs] = {};
        LANE_ROLLED
        for (int word = 0; word < kGroupWords; ++word) {
            const Factor factor(loaded<Bytes>(codes + word * width));
            LANE_UNROLL
            for (int i = 0; i < kOutputs; ++i) sums[i] = factor.dot(sums[i], (Bytes)(Fours{} + square.words[word][first + i]));
        }
        LANE_UNROLL
        for (int i = 0; i < kOutputs; ++i) totals[first + i] += to_reals(sums[i]) * scales;
    }
}

// For many vectors the lanes lie across them, and each word of weights is broadcast.
void add_for_many(const Planes& planes, const PlaneProduct& product, int64_t first_group, int64_t end_group) {
    const Features inputs(planes, product.transposed), outputs(planes, !product.transposed);
    const int64_t width = product.width;
    Squares squares(planes, planes.byte_levels, product.transposed);
    for (int64_t output_group = first_group; output_group < end_group; ++output_group) {
        Reals totals[kMostWidth / kSums][kGroup] = {};
        for (int64_t group = 0; group < inputs.groups; ++group) {
            const Square& square = squares.between(group, output_group);
            for (int64_t at = 0; at < width; at += kSums) {
                const Reals scales = loaded<Reals>(product.scales + group * width + at);
                add_square(square, product.codes + group * kGroupWords * width + at, width, scales, totals[at / kSums]);
            }
        }
        for (int member = 0; member < kGroup; ++member) {
            const int64_t output = outputs.at(output_group, member);
            for (int64_t at = 0; at < width && output < outputs.count; at += kSums) {
                float* out = product.out + output * width + at;
                const Reals sums = loaded<Reals>(out) + totals[at / kSums][member] * planes.unit;
                memcpy(out, &sums, sizeof sums);
            }
        }
    }
}

void add_rounded(const Planes& planes, const PlaneProduct& product, int64_t first_group, int64_t end_group) {
    if (product.width > 1) return add_for_many(planes, product, first_group, end_group);
    with_digit_bits(planes.digit_bits, [&](auto bits) {
        (product.transposed ? add_across_lines<bits> : add_along_lines<bits>)(planes, product, first_group, end_group);
    });
}

// Numbers the levels of the even subsets from 1, so that the opposite of a level has the opposite number.
struct LevelNumbers {
    int8_t table[2][kMostRadix];
    float levels[4 * kMostRadix + 1] = {};

    explicit LevelNumbers(const Planes& planes) {
        for (int number = 1; number <= 2 * kMostRadix; ++number) {
            const int subset = (number - 1) / kMostRadix, digit = (number - 1) % kMostRadix;
            table[subset][digit] = int8_t(number);
            levels[2 * kMostRadix + number] = planes.levels[subset][digit];
            levels[2 * kMostRadix - number] = -planes.levels[subset][digit];
        }
    }

    float level_of(int8_t number) const { return levels[2 * kMostRadix + number]; }
};

// Inputs that are all zero are passed over, as most are when a row is looked up.
void add_exact(const Planes& planes, const PlaneProduct& product, int64_t first_group, int64_t end_group) {
    const Features inputs(planes, product.transposed), outputs(planes, !product.transposed);
    const int64_t width = product.width;
    const LevelNumbers numbers(planes);
    Squares squares(planes, numbers.table, product.transposed);
    for (int64_t group = 0; group < inputs.groups; ++group) {
        int live_members[kGroup], live_count = 0;
        for (int member = 0; member < kGroup; ++member) {
            const int64_t input = inputs.at(group, member);
            bool live = false;
            for (int64_t at = 0; at < width && input < inputs.count; ++at) live |= product.in[input * width + at] != 0;
            if (live) live_members[live_count++] = member;
        }
        for (int64_t output_group = first_group; output_group < end_group && live_count; ++output_group) {
            const Square& square = squares.between(group, output_group);
            for (int member = 0; member < kGroup; ++member) {
                const int64_t output = outputs.at(output_group, member);
                for (int i = 0; i < live_count && output < outputs.count; ++i) {
                    const float level = numbers.level_of(square.at(live_members[i], member));
                    const float* __restrict__ in = product.in + inputs.at(group, live_members[i]) * width;
                    float* __restrict__ out = product.out + output * width;
                    for (int64_t at = 0; at < width; ++at) out[at] += level * in[at];
                }
            }
        }
    }
}

}  // namespace

const PlaneKernels tensorroll::OF_THIS_SET(planes_){kBandLines, transcode, round_inputs, add_rounded, add_exact};
