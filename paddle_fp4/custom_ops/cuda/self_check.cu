// Tries a GEMM path on the user's own card and library, beside the fp32 kernel. It is all host code.
#include <cmath>
#include <cstdio>

#include "gemm_paths.h"
#include "operands.h"
#include "rounding.h"
#include "runtime.cuh"

namespace fp4::gpu {
namespace {

// Each length ends inside a tile, of the output and of the swizzled scales.
struct Shape {
  int64_t rows, cols, depth;
};

// Deep enough that a main loop comes round to its first stage again, and promotes its sums several times.
#ifndef FP4_LARGE_CHECK
#define FP4_LARGE_CHECK 1032, 960, 1056
#endif
constexpr Shape kSmall{136, 192, 96}, kLarge{FP4_LARGE_CHECK};

enum Use {
  kRowScales = 1,
  kBias = 2,
  kAddend = 4,
  kInPlace = 8,
  kDge = 16,
  kPromote = 32,
  kFewProcessors = 64,
  kAgainPromoted = 128  // one set of operands serves both kinds of sums
};

struct Case {
  const char* name;
  DType a, b, out;
  int uses;
  Shape shape = kSmall;
};

// The products of training, which between them reach each of a path's kernels. Then a large one.
std::vector<Case> cases_of(Path path) {
  constexpr DType e2m1 = DType::e2m1, e4m3 = DType::e4m3, e5m2 = DType::e5m2, bf16 = DType::bf16,
                  f32 = DType::f32;
  const auto large = [](DType dtype, int uses) {
    return Case{"large product", dtype, dtype, DType::bf16, uses, kLarge};
  };
  const Case in_16_bits{"bf16 product", bf16, bf16, bf16, kRowScales | kDge};
  if (path == Path::ampere) return {in_16_bits, large(bf16, 0)};
  if (path == Path::cublaslt_fp4) {
    return {{"output", e2m1, e2m1, bf16, kBias},
            {"product with row scales and DGE", e2m1, e2m1, bf16, kRowScales | kDge},
            {"weight gradient in fp32", e2m1, e2m1, f32, kInPlace},
            large(e2m1, 0)};
  }
  std::vector<Case> cases{{"output", e4m3, e4m3, bf16, kBias},
                          {"input gradient", e5m2, e4m3, bf16, kAddend},
                          {"weight gradient", e4m3, e5m2, bf16, kRowScales | kDge | kPromote},
                          {"weight gradient in fp32", e4m3, e5m2, f32, kInPlace | kDge | kPromote},
                          large(e4m3, kAgainPromoted)};
  if (path == Path::cublaslt_fp8) return cases;
  // On few multiprocessors, an output takes Hopper's wide tiles, and each block takes several in turn.
  cases.front().uses |= kRowScales | kFewProcessors;
  cases.back().uses |= kFewProcessors;
  cases.push_back(in_16_bits);
  return cases;
}

// Operands hold e2m1's values, which every dtype does, and whose sums at these depths even Hopper keeps.
using Codes = std::vector<uint8_t>;

// Through a table, since a large case has millions of values.
template <typename T, typename Convert>
std::vector<T> decoded(const Codes& codes, Convert convert) {
  T table[16];
  for (int code = 0; code < 16; ++code) table[code] = T(convert(decode(minifloat(Format::e2m1), code)));
  std::vector<T> values(codes.size());
  std::transform(codes.begin(), codes.end(), values.begin(), [&](uint8_t code) { return table[code]; });
  return values;
}

std::vector<float> as_floats(const Codes& codes) {
  return decoded<float>(codes, [](float value) { return value; });
}

// A stream and memory of its own, so that the caller's work, and a graph that it is capturing, are left
// alone.
class Bench {
 public:
  Bench() {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "make a stream");
    check(cudaThreadExchangeStreamCaptureMode(&capture_mode_), "step outside a graph's capture");
  }
  Bench(const Bench&) = delete;
  ~Bench() {
    for (void* data : held_) cudaFree(data);
    cudaStreamDestroy(stream_);
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  }

  Context context() {
    const auto allocate = [](void* self, int64_t bytes) {
      void* data = nullptr;
      check(cudaMalloc(&data, bytes), "allocate");
      return static_cast<Bench*>(self)->held_.emplace_back(data);
    };
    return {stream_, allocate, this};
  }

  template <typename T>
  T* upload(const std::vector<T>& values) {
    T* const data = context().scratch<T>(values.size());
    copy(data, values.data(), values.size() * sizeof(T));
    return data;
  }

  Output upload(const Codes& codes, DType dtype) {
    if (dtype == DType::f32) return {upload(as_floats(codes)), dtype};
    if (dtype == DType::bf16)
      return {upload(decoded<uint16_t>(codes, [](float value) { return float_to_bf16(value); })), dtype};
    const Minifloat format = minifloat(dtype == DType::e4m3 ? Format::e4m3 : Format::e5m2);
    return {upload(decoded<uint8_t>(codes, [&](float value) { return encode(format, value); })), dtype};
  }

  // All NaNs.
  Output unwritten(int64_t count, DType dtype) {
    const int64_t bytes = count * size_of(dtype);
    return {fill_bytes(context(), context().scratch<char>(bytes), bytes, 0xFF), dtype};
  }

  template <typename T>
  std::vector<T> download(Output matrix, int64_t count) {
    std::vector<T> values(count);
    copy(values.data(), matrix.data, count * sizeof(T));
    return values;
  }

 private:
  void copy(void* to, const void* from, size_t bytes) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy");
    check(cudaStreamSynchronize(stream_), "finish a product");
  }

  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
  cudaStream_t stream_ = nullptr;
  std::vector<void*> held_;
};

class Trial {
 public:
  explicit Trial(const Case& tried)
      : case_(tried), rows_(tried.shape.rows), cols_(tried.shape.cols), depth_(tried.shape.depth) {}

  // Returns the largest error that is over the limit, as a share of its row's largest value; or else 0.
  float error_of(Path path) {
    const int64_t count = rows_ * cols_;
    GemmArgs args{}, plain{};
    make_operand(case_.a, rows_, args.a, plain.a);
    make_operand(case_.b, cols_, args.b, plain.b);
    args.depth = depth_;
    args.alpha = 0.5f;
    args.promote = uses(kPromote);
    args.spare_processors = uses(kFewProcessors) ? INT32_MAX : 0;
    if (uses(kBias)) args.bias = input(cols_, DType::bf16);
    if (uses(kDge)) args.dge = {input(count, DType::bf16), scales(cols_), false, 5.f, 3.f};
    if (uses(kAddend)) args.addend = input(count, case_.out);
    args.out =
        uses(kInPlace) ? bench_.upload(draw_codes(count), case_.out) : bench_.unwritten(count, case_.out);
    if (uses(kInPlace)) args.addend = {args.out.data, case_.out};

    GemmArgs reference = args;
    reference.a = plain.a, reference.b = plain.b;
    reference.out = bench_.unwritten(count, DType::f32);
    for (const GemmArgs& part : parts_of(path, reference)) multiply_in_fp32(bench_.context(), part);
    const std::vector<float> wanted = bench_.download<float>(reference.out, count);

    const float error = multiply_and_compare(path, args, wanted);
    if (error != 0.f || !uses(kAgainPromoted)) return error;
    args.promote = true;
    args.out = bench_.unwritten(count, case_.out);
    return multiply_and_compare(path, args, wanted);
  }

 private:
  bool uses(Use use) const { return (case_.uses & use) != 0; }

  // Groups differ in their rows and in their depth, as experts do.
  std::vector<GemmArgs> parts_of(Path path, const GemmArgs& args) const {
    if (path != Path::groups) return {args};
    std::vector<GemmArgs> groups{rows_of(args, 0, 1), rows_of(args, 1, 5), rows_of(args, 6, rows_ - 6)};
    groups[1].depth = 16;
    return groups;
  }

  float multiply_and_compare(Path path, const GemmArgs& args, const std::vector<float>& wanted) {
    if (path == Path::groups) {
      multiply_in_one_launch(bench_.context(), parts_of(path, args));
    } else if (multiply_by(path, bench_.context(), args) < rows_) {
      throw std::runtime_error("it has no algorithm");
    }
    if (case_.out == DType::f32)
      return largest_error(bench_.download<float>(args.out, wanted.size()), wanted);
    return largest_error(bench_.download<uint16_t>(args.out, wanted.size()), wanted);
  }

  uint32_t draw() { return scramble(++draws_); }

  Codes draw_codes(int64_t count) {
    Codes codes(count);
    uint32_t next = draws_;  // a store of bytes could change a member, which would keep the loop scalar
    for (uint8_t& code : codes) code = scramble(++next) % 16;
    draws_ = next;
    return codes;
  }

  Input input(int64_t count, DType dtype) { return {bench_.upload(draw_codes(count), dtype).data, dtype}; }

  Factors scales(int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = 1.1f + float(draw() % 64) / 64;
    return {bench_.upload(values), count > 1};
  }

  void make_operand(DType dtype, int64_t rows, Operand& tried, Operand& plain) {
    const Factors factors = scales(uses(kRowScales) ? rows : 1);
    const Codes codes = draw_codes(rows * depth_);
    std::vector<float> values = as_floats(codes);
    tried = dtype == DType::e2m1
                ? packed_operand(pack(codes, values, rows), factors)
                : Operand{{bench_.upload(codes, dtype).data, dtype}, rows, depth_, false, factors};
    plain = {{bench_.upload(values), DType::f32}, rows, depth_, false, factors};
  }

  // As records, with a scale for each block that `values` is multiplied by. Row 1's scales are subnormal.
  Packed pack(const Codes& codes, std::vector<float>& values, int64_t rows) {
    const int64_t blocks = depth_ / 16, record_bytes = round_up(depth_ / 2 + blocks, 16);
    std::vector<uint8_t> records(rows * record_bytes);
    for (int64_t row = 0; row < rows; ++row) {
      uint8_t* const record = &records[row * record_bytes];
      const int64_t first = row * depth_;
      for (int64_t i = 0; i < depth_ / 2; ++i)
        record[i] = codes[first + 2 * i] | codes[first + 2 * i + 1] << 4;
      for (int64_t block = 0; block < blocks; ++block) {
        const uint8_t scale = uint8_t(row == 1 ? 1 + draw() % 7 : 40 + draw() % 24);
        record[depth_ / 2 + block] = scale;
        const float factor = decode(minifloat(Format::e4m3), scale);
        for (int i = 0; i < 16; ++i) values[first + 16 * block + i] *= factor;
      }
    }
    Packed out{Format::nvfp4, Granularity::block, rows, depth_, bench_.upload(records)};
    out.scales = out.codes + depth_ / 2;
    out.record_bytes = record_bytes;
    return out;
  }

  static float widened(float value) { return value; }
  static float widened(uint16_t bits) { return bf16_to_float(bits); }

  template <typename Stored>
  float largest_error(const std::vector<Stored>& got, const std::vector<float>& wanted) const {
    // A bf16 output may be rounded twice.
    const float rounding = case_.out == DType::bf16 ? 0x1p-7f : 0.f;
    float worst = 0.f;
    for (int64_t start = 0; start < rows_ * cols_; start += cols_) {
      float row_amax = 0.f;
      for (int64_t i = start; i < start + cols_; ++i) row_amax = std::max(row_amax, std::fabs(wanted[i]));
      for (int64_t i = start; i < start + cols_; ++i) {
        const float error = std::fabs(widened(got[i]) - wanted[i]);
        if (std::isnan(error)) return error;
        if (error > rounding * std::fabs(wanted[i]) + 0x1p-9f * row_amax)
          worst = std::max(worst, error / row_amax);
      }
    }
    return worst;
  }

  const Case case_;
  const int64_t rows_, cols_, depth_;
  Bench bench_;
  uint32_t draws_ = 0;
};

}  // namespace

std::string self_check(Path path) {
  for (const Case& tried : cases_of(path)) {
    try {
      const float error = Trial(tried).error_of(path);
      if (error == 0.f) continue;
      char share[32];
      snprintf(share, sizeof share, "%.3g", error);
      return std::string("its ") + tried.name + " is off by " + share + " of a row's largest value";
    } catch (const OutOfMemory&) {
      throw;
    } catch (const std::runtime_error& error) {
      return std::string("for its ") + tried.name + ", " + error.what();
    }
  }
  return "";
}

}  // namespace fp4::gpu
