#include "expand_operand.h"

#include <array>
#include <vector>

#include "scales.h"
#include "unpack.h"

namespace fp4::cpu {
namespace {

// The largest block scale along each row of an mxfp4 operand. Transposed, 32 rows share one.
std::vector<uint8_t> largest_block_scales(const Packed& in, bool transpose) {
  const int64_t blocks = ceil_div(in.cols, 32);
  std::vector<uint8_t> largest(transpose ? blocks : in.rows, 0);
  uint8_t* __restrict to = largest.data();
  for (int64_t row = 0; row < in.rows && blocks; ++row) {
    const uint8_t* bytes = block_scales_of(in, row);
    if (transpose) {
      for (int64_t j = 0; j < blocks; ++j) to[j] = std::max(to[j], bytes[j]);
    } else {
      for (int64_t j = 0; j < blocks; ++j) to[row] = std::max(to[row], bytes[j]);
    }
  }
  return largest;
}

// Writes runs of an FP8 operand. Each 4-bit code is looked up in a table that has its multiplier built in.
class Fp8Operand {
 public:
  // `largest` is what largest_block_scales gives, for mxfp4.
  Fp8Operand(const ExpandArgs& args, const uint8_t* largest)
      : in_(args.in),
        transposed_(args.transpose),
        largest_(largest),
        usual_multiplier_(in_.outliers.folded_scales ? 1.f / kFoldFactor : 1.f),
        usual_table_(fp8_table(in_.format, usual_multiplier_)) {}

  // `col` is a multiple of 32.
  void write_run(int64_t row, int64_t col, int64_t count, uint8_t* to) const {
    const uint8_t* codes = codes_of(in_, row) + code_bytes(in_.format, col);
    if (!is_four_bit(in_.format)) return void(memcpy(to, codes, count));
    if (in_.format != Format::mxfp4) return unpack_codes(codes, count, table_of_row(row), to);
    const uint8_t* scales = block_scales_of(in_, row);
    const Byte16* tables = mxfp4_tables();
    for (int64_t j = 0, block = col / 32; j < count; j += 32, ++block) {
      const float multiplier = mxfp4_operand_multiplier(scales[block], largest_[transposed_ ? block : row]);
      unpack_codes(codes + j / 2, std::min<int64_t>(32, count - j), tables[to_bits(multiplier) >> 23],
                   to + j);
    }
  }

 private:
  Byte16 table_of_row(int64_t row) const {
    if (!in_.outliers.folded_scales) return usual_table_;
    const float multiplier = fold_multiplier(scale_of(in_, row), folded_scale_of(in_, row));
    return multiplier == usual_multiplier_ ? usual_table_ : fp8_table(in_.format, multiplier);
  }

  // An mxfp4 block's multiplier is zero or a power of two, so its exponent field picks its table.
  static const Byte16* mxfp4_tables() {
    static const auto tables = [] {
      std::array<Byte16, 255> made;
      for (uint32_t exponent = 0; exponent < made.size(); ++exponent)
        made[exponent] = fp8_table(Format::mxfp4, from_bits(exponent << 23), Format::e5m2);
      return made;
    }();
    return tables.data();
  }

  const Packed& in_;
  const bool transposed_;
  const uint8_t* const largest_;
  const float usual_multiplier_;
  const Byte16 usual_table_;
};

// Writes runs of nvfp4's bf16 operand. Each block scale has a table of the 16 values that its codes stand
// for.
class Nvfp4Operand {
 public:
  explicit Nvfp4Operand(const Packed& in) : in_(in) {}

  // `col` is a multiple of 16.
  void write_run(int64_t row, int64_t col, int64_t count, uint16_t* to) const {
    static const std::array<Table, 256> tables = make_tables();
    const uint8_t* codes = codes_of(in_, row) + col / 2;
    const uint8_t* scales =
        block_scales_of(in_, in_.granularity == Granularity::tile ? row / 16 : row) + col / 16;
    const int64_t whole = count / 16, rest = count % 16;
    for (int64_t block = 0; block < whole; ++block)
      unpack_block(codes + 8 * block, tables[scales[block]], to + 16 * block);
    if (rest == 0) return;
    uint8_t last_codes[8] = {};
    uint16_t last[16];
    memcpy(last_codes, codes + 8 * whole, ceil_div(rest, 2));
    unpack_block(last_codes, tables[scales[whole]], last);
    std::copy_n(last, rest, to + 16 * whole);
  }

 private:
  struct Table {
    Byte16 low_bytes, high_bytes;
  };

  static std::array<Table, 256> make_tables() {
    std::array<Table, 256> tables;
    for (uint32_t byte = 0; byte < tables.size(); ++byte) {
      const float scale = block_scale_value(Format::nvfp4, byte);
      for (uint32_t code = 0; code < 16; ++code) {
        const uint16_t value = float_to_bf16(decode(minifloat(Format::nvfp4), code) * scale);
        tables[byte].low_bytes[code] = uint8_t(value);
        tables[byte].high_bytes[code] = uint8_t(value >> 8);
      }
    }
    return tables;
  }

  static void unpack_block(const uint8_t* packed, const Table& table, uint16_t* to) {
    using Word2 = uint64_t __attribute__((vector_size(16)));
    const Byte16 pairs = Byte16(Word2{load_vector<uint64_t>(packed), 0});
    const Byte16 codes = interleave<0>(pairs & 15, pairs >> 4);
    const Byte16 low = look_up(table.low_bytes, codes), high = look_up(table.high_bytes, codes);
    store_vector(interleave<0>(low, high), to);
    store_vector(interleave<1>(low, high), to + 8);
  }

  const Packed& in_;
};

template <typename Element, typename Writer>
void write_operand(const ExpandArgs& args, const Writer& writer) {
  const Packed& in = args.in;
  auto* out = static_cast<Element*>(args.out.data);
  if (!args.transpose) {
    return parallel_ranges(in.rows, in.rows * in.cols, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) writer.write_run(row, 0, in.cols, out + row * args.stride);
    });
  }
  for_each_tile(in.rows, in.cols, [&](Tile& tile) {
    for (int64_t i = 0; i < tile.rows; ++i) {
      prefetch_next_codes(in, tile.row + i, tile.col);
      if constexpr (sizeof(Element) == 1) {
        writer.write_run(tile.row + i, tile.col, tile.cols, tile.bytes[i]);
      } else {
        writer.write_run(tile.row + i, tile.col, tile.cols, tile.halves[i]);
      }
    }
    tile.write_transposed(out, args.stride);
  });
}

void write_operand_scales(const ExpandArgs& args, const uint8_t* largest) {
  const Packed& in = args.in;
  if (in.format == Format::mxfp4) {
    for (int64_t i = 0; i < (args.transpose ? in.cols : in.rows); ++i) {
      args.scales[i] = mxfp4_operand_scale(largest[args.transpose ? i / 32 : i]);
    }
    return;
  }
  for (int64_t row = 0; row < in.rows; ++row) {
    args.scales[row] = in.tensor_scale             ? in.tensor_scale[row * in.tensor_scale_stride]
                       : in.outliers.folded_scales ? folded_scale_of(in, row)
                                                   : scale_of(in, row);
  }
}

}  // namespace

void expand_operand(const ExpandArgs& args) {
  const Packed& in = args.in;
  std::vector<uint8_t> largest;
  if (in.format == Format::mxfp4) largest = largest_block_scales(in, args.transpose);
  if (args.scales) write_operand_scales(args, largest.data());
  if (!args.out.data) return;
  if (in.format == Format::nvfp4) {
    write_operand<uint16_t>(args, Nvfp4Operand(in));
  } else {
    write_operand<uint8_t>(args, Fp8Operand(args, largest.data()));
  }
}

}  // namespace fp4::cpu
