// Turns packed 4-bit codes into bytes by table lookup.
#pragma once

#include "tile.h"
#include "vectors.h"

namespace fp4::cpu {

// What each 4-bit code, times `multiplier`, is in an FP8 format.
inline Byte16 fp8_table(Format from, float multiplier, Format to = Format::e4m3) {
  uint8_t table[16];
  for (uint32_t code = 0; code < 16; ++code)
    table[code] = encode(minifloat(to), decode(minifloat(from), code) * multiplier);
  return load_vector<Byte16>(table);
}

// Looks up 32 packed 4-bit codes.
FP4_INLINE void unpack_32(const uint8_t* packed, Byte16 table, uint8_t* to) {
  const Byte16 pairs = load_vector<Byte16>(packed);
  const Byte16 even = look_up(table, pairs & 15), odd = look_up(table, pairs >> 4);
  store_vector(interleave<0>(even, odd), to);
  store_vector(interleave<1>(even, odd), to + 16);
}

FP4_INLINE void unpack_codes(const uint8_t* packed, int64_t count, Byte16 table, uint8_t* to) {
  int64_t done = 0;
  for (; done + 32 <= count; done += 32) unpack_32(packed + done / 2, table, to + done);
  if (done == count) return;
  uint8_t last_packed[16] = {}, last[32];
  memcpy(last_packed, packed + done / 2, ceil_div(count - done, 2));
  unpack_32(last_packed, table, last);
  memcpy(to + done, last, count - done);
}

// Starts to fetch a row's codes in the tile after the one at `col`.
inline void prefetch_next_codes(const Packed& in, int64_t row, int64_t col) {
  const bool is_last = col + Tile::kCols >= in.cols;
  const uint8_t* codes = codes_of(in, is_last ? row + Tile::kRows : row);
  prefetch_run({codes, DType::u8}, is_last ? 0 : code_bytes(in.format, col + Tile::kCols),
               code_bytes(in.format, Tile::kCols));
}

}  // namespace fp4::cpu
