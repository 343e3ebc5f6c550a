// The kernels of the 8-bit wire format (wire_format.h).
//
// A thread takes the same chunk of 8 values in a few rows, so that every access is coalesced and several are
// in flight. Two neighbouring lanes share a Hadamard transform, and four a scale. Since they shuffle, no
// thread returns early.
//
// With `kAligned`, every chunk is whole and moves in one access. The host picks that wherever it can.
#include "chunks.cuh"
#include "wire_format.h"

namespace fp4::gpu {
namespace {

constexpr int kThreads = 256, kEncodeRows = 4, kSumRows = 2;
// Allows 64 registers. Left to itself, the compiler saves some by putting loads off.
constexpr int kResident = 4;
constexpr int kLanesPerBlock = kWireBlock / kChunk;

using Codes = Words<2>;

Grid grid_over_bands(int64_t rows, int64_t cols, int rows_per_thread) {
  const int64_t items = ceil_div(rows, rows_per_thread) * wire_blocks(cols) * kLanesPerBlock;
  return {ceil_div(items, kThreads), kThreads};
}

// A thread's chunks, and where their codes and scale lie in an encoded matrix.
struct Chunks {
  int64_t first_row, col;
  int rows;   // 0 past the last row
  int count;  // of values in each; 0 in the padding of the last block
  int64_t row_bytes, codes, scale;

  FP4_DEVICE Chunks(int64_t all_rows, int64_t cols, int rows_per_thread) {
    const uint64_t across = uint64_t(cols + kWireBlock - 1) / kWireBlock * kLanesPerBlock;
    const uint64_t band = uint64_t(item_index()) / across, chunk = item_index() - band * across;
    first_row = band * rows_per_thread;
    col = chunk * kChunk;
    rows = count_before(all_rows, first_row, rows_per_thread);
    count = count_before(cols, col);
    row_bytes = wire_row_bytes(cols);
    codes = first_row * row_bytes + col;
    scale = first_row * row_bytes + across * kChunk + chunk / kLanesPerBlock * 2;
  }
};

template <bool kAligned, int kWords, typename T>
FP4_DEVICE Words<kWords> load(const T* data, int count) {
  if constexpr (kAligned) {
    return count ? *reinterpret_cast<const Words<kWords>*>(data) : Words<kWords>{};
  } else {
    return load_words<kWords>(data, count);
  }
}

template <bool kAligned, int kWords, typename T>
FP4_DEVICE void store(T* data, const Words<kWords>& words, int count) {
  if constexpr (kAligned) {
    // A plain assignment is split into 4-byte stores.
    const uint32_t* w = words.words;
    if (!count) return;
    if constexpr (kWords == 2) __stwb(reinterpret_cast<uint2*>(data), make_uint2(w[0], w[1]));
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i, w += 4) {
      __stwb(reinterpret_cast<uint4*>(data) + i, make_uint4(w[0], w[1], w[2], w[3]));
    }
  } else {
    store_words(data, words, count);
  }
}

// NaN if either is, in one instruction.
FP4_DEVICE float max_or_nan(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a > b ? a : b;
#endif
}

// The four stages of `hadamard16`, without its factor. The last is between two lanes.
FP4_DEVICE void transform(Values& values) {
#pragma unroll
  for (int span = 1; span < kChunk; span *= 2) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i & span) continue;
      const float first = values[i], second = values[i + span];
      values[i] = first + second;
      values[i + span] = first - second;
    }
  }
  const float sign = threadIdx.x % 2 ? -1.f : 1.f;
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    values[i] = fmaf(values[i], sign, __shfl_xor_sync(kAllLanes, values[i], 1));
}

// Encodes one of the thread's rows.
template <bool kAligned>
FP4_DEVICE void store_encoded(const Values& transformed, const Chunks& at, int row, uint8_t* encoded) {
  float amax = fabsf(transformed[0]);
#pragma unroll
  for (int i = 1; i < kChunk; ++i) amax = max_or_nan(amax, fabsf(transformed[i]));
  const WireScale scale = wire_scale(max_across<1, kLanesPerBlock>(to_bits(amax)));
  Codes codes;
#pragma unroll
  for (int word = 0; word < 2; ++word) {
    const auto code = [&](int i) { return wire_code(transformed[4 * word + i], scale.multiplier); };
    const uint32_t low = __byte_perm(code(0), code(1), 0x40), high = __byte_perm(code(2), code(3), 0x40);
    codes.words[word] = scale.finite ? __byte_perm(low, high, 0x5410) : 0;
  }
  if (row >= at.rows) return;
  encoded += row * at.row_bytes;
  store<kAligned>(reinterpret_cast<uint32_t*>(encoded + at.codes), codes, 2);
  if (threadIdx.x % kLanesPerBlock == 0) *reinterpret_cast<uint16_t*>(encoded + at.scale) = scale.bits;
}

FP4_DEVICE void zero_padding(const Chunks& at, int64_t cols, uint8_t* encoded) {
  if (at.col != 0) return;
  const int64_t used = wire_blocks(cols) * (kWireBlock + 2);
#pragma unroll 1
  for (int64_t row = at.first_row; row < at.first_row + at.rows; ++row) {
#pragma unroll 1
    for (int64_t byte = used; byte < at.row_bytes; ++byte) encoded[row * at.row_bytes + byte] = 0;
  }
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads, kResident)
    encode_rows(const __grid_constant__ WireEncodeArgs args) {
  const Chunks at(args.rows, args.cols, kEncodeRows);
  const T* const first = static_cast<const T*>(args.values.data) + at.first_row * args.cols + at.col;
  Chunk<T> chunks[kEncodeRows];
#pragma unroll
  for (int row = 0; row < kEncodeRows; ++row) {
    chunks[row] = load<kAligned, sizeof(Chunk<T>) / 4>(first + row * args.cols, row < at.rows ? at.count : 0);
  }
  // Here, because no load can be put off past its stores: all four are then in flight together.
  zero_padding(at, args.cols, args.encoded);
#pragma unroll
  for (int row = 0; row < kEncodeRows; ++row) {
    Values values = unpack<T>(chunks[row]);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] *= kWireTransformFactor;
    transform(values);
    store_encoded<kAligned>(values, at, row, args.encoded);
  }
}

// One rank's part of a thread's chunks.
struct EncodedChunks {
  Codes codes[kSumRows];
  uint16_t scales[kSumRows];
};

template <bool kAligned>
FP4_DEVICE EncodedChunks load_part(const uint8_t* part, const Chunks& at) {
  EncodedChunks out;
#pragma unroll
  for (int row = 0; row < kSumRows; ++row, part += at.row_bytes) {
    const bool exists = row < at.rows;
    out.codes[row] = load<kAligned, 2>(reinterpret_cast<const uint32_t*>(part + at.codes), exists ? 2 : 0);
    out.scales[row] = exists ? *reinterpret_cast<const uint16_t*>(part + at.scale) : 0;
  }
  return out;
}

FP4_DEVICE void add_part(const EncodedChunks& part, Values (&totals)[kSumRows]) {
#pragma unroll
  for (int row = 0; row < kSumRows; ++row) {
    const float scale = bf16_to_float(part.scales[row]);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      // code + 128 as the low byte of 2^23. The instruction that converts integers has a quarter of the rate.
      const uint32_t unsigned_codes = part.codes[row].words[i / 4] ^ 0x80808080u;
      const float shifted = from_bits(__byte_perm(unsigned_codes, to_bits(0x1p23f), 0x7650 + i % 4));
      // The product is exact, so fusing it changes no bit.
      totals[row][i] = fmaf(shifted - (0x1p23f + 128.f), scale, totals[row][i]);
    }
  }
}

template <bool kAligned>
FP4_DEVICE void add_parts(const WireSumArgs& args, const Chunks& at, Values (&totals)[kSumRows]) {
  EncodedChunks current = load_part<kAligned>(args.part(0), at);
#pragma unroll 1
  for (int index = 1; index < args.count; ++index) {
    const EncodedChunks next = load_part<kAligned>(args.part(index), at);
    add_part(current, totals);
    current = next;
  }
  add_part(current, totals);
}

FP4_DEVICE void add(Values& totals, const Values& terms) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) totals[i] += terms[i];
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads, kResident)
    sum_and_decode(const __grid_constant__ WireSumArgs args) {
  const Chunks at(args.rows, args.cols, kSumRows);
  Values totals[kSumRows] = {};
  add_parts<kAligned>(args, at, totals);
#pragma unroll
  for (int row = 0; row < kSumRows; ++row) transform(totals[row]);

  const auto index_of = [&](int row) { return (at.first_row + row) * args.cols + at.col; };
  const auto count_of = [&](int row) { return row < at.rows ? at.count : 0; };
  if (args.bias.data) {
    const Values bias = load_values(args.bias, at.col, at.count);
#pragma unroll
    for (int row = 0; row < kSumRows; ++row) add(totals[row], bias);
  }
  if (args.addend.data) {
    Chunk<float> addends[kSumRows];
#pragma unroll
    for (int row = 0; row < kSumRows; ++row) addends[row] = fetch(args.addend, index_of(row), count_of(row));
#pragma unroll
    for (int row = 0; row < kSumRows; ++row) add(totals[row], unpack(addends[row], args.addend.dtype));
  }
  if (args.saturate) {
    const float largest = largest_value(args.out.dtype);
#pragma unroll
    for (int row = 0; row < kSumRows; ++row) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        totals[row][i] = max_or_nan(-max_or_nan(-totals[row][i], -largest), -largest);
      }
    }
  }
#pragma unroll
  for (int row = 0; row < kSumRows; ++row) {
    store<kAligned>(static_cast<T*>(args.out.data) + index_of(row), pack<T>(totals[row]), count_of(row));
  }
}

template <bool kAligned>
__global__ void __launch_bounds__(kThreads, kResident)
    sum_and_encode(const __grid_constant__ WireSumArgs args) {
  const Chunks at(args.rows, args.cols, kSumRows);
  Values totals[kSumRows] = {};
  add_parts<kAligned>(args, at, totals);
#pragma unroll
  for (int row = 0; row < kSumRows; ++row) store_encoded<kAligned>(totals[row], at, row, args.encoded);
  zero_padding(at, args.cols, args.encoded);
}

}  // namespace

void wire_encode(const Context& context, const WireEncodeArgs& args) {
  const bool aligned =
      args.cols % kChunk == 0 && is_aligned(args.values.data, 16) && is_aligned(args.encoded, sizeof(Codes));
  with_float_type(args.values.dtype, [&](auto element) {
    using T = decltype(element);
    launch(context, grid_over_bands(args.rows, args.cols, kEncodeRows),
           aligned ? encode_rows<T, true> : encode_rows<T, false>, args);
  });
}

void wire_sum(const Context& context, const WireSumArgs& args) {
  bool aligned = is_aligned(args.encoded, sizeof(Codes));
  for (int part = 0; part < args.count; ++part) aligned &= is_aligned(args.part(part), sizeof(Codes));
  const Grid grid = grid_over_bands(args.rows, args.cols, kSumRows);
  if (args.encoded)
    return launch(context, grid, aligned ? sum_and_encode<true> : sum_and_encode<false>, args);
  aligned &= args.cols % kChunk == 0 && is_aligned(args.out.data, 16);
  with_float_type(args.out.dtype, [&](auto element) {
    using T = decltype(element);
    launch(context, grid, aligned ? sum_and_decode<T, true> : sum_and_decode<T, false>, args);
  });
}

}  // namespace fp4::gpu
