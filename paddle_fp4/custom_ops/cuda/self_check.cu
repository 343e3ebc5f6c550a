// Tries a GEMM path on the user's own card and library, beside the fp32 kernel. It is all host code.
#include <cmath>
#include <cstdio>

#include "gemm_paths.h"
#include "operands.h"
#include "rounding.h"
#include "runtime.cuh"

namespace fp4::gpu {
namespace {

// Each ends inside a tile, of the output and of the swizzled scales.
constexpr int64_t kRows = 136, kCols = 192, kDepth = 96, kBlocks = kDepth / 16;

enum Use {
  kRowScales = 1,
  kBias = 2,
  kAddend = 4,
  kInPlace = 8,
  kDge = 16,
  kPromote = 32,
  kFewProcessors = 64
};

struct Case {
  const char* name;
  DType a, b, out;
  int uses;
};

// The products of training, which between them reach each of a path's kernels.
std::vector<Case> cases_of(Path path) {
  constexpr DType e2m1 = DType::e2m1, e4m3 = DType::e4m3, e5m2 = DType::e5m2, bf16 = DType::bf16,
                  f32 = DType::f32;
  const Case in_16_bits{"bf16 product", bf16, bf16, bf16, kRowScales | kDge};
  if (path == Path::ampere) return {in_16_bits};
  if (path == Path::cublaslt_fp4) {
    return {{"output", e2m1, e2m1, bf16, kBias},
            {"product with row scales and DGE", e2m1, e2m1, bf16, kRowScales | kDge},
            {"weight gradient in fp32", e2m1, e2m1, f32, kInPlace}};
  }
  std::vector<Case> cases{{"output", e4m3, e4m3, bf16, kBias},
                          {"input gradient", e5m2, e4m3, bf16, kAddend},
                          {"weight gradient", e4m3, e5m2, bf16, kRowScales | kDge | kPromote},
                          {"weight gradient in fp32", e4m3, e5m2, f32, kInPlace | kDge | kPromote}};
  // On few multiprocessors, even this small product takes Hopper's wide tiles.
  if (path == Path::hopper || path == Path::groups)
    cases[0].uses |= kRowScales | kFewProcessors, cases.push_back(in_16_bits);
  return cases;
}

// A stream and memory of its own, so that the caller's work, and a graph that it is capturing, are left
// alone.
class Bench {
 public:
  Bench() {
    check(cudaThreadExchangeStreamCaptureMode(&capture_mode_), "step outside a graph's capture");
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "make a stream");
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

  Output upload(const std::vector<float>& values, DType dtype) {
    if (dtype == DType::f32) return {upload(values), dtype};
    if (dtype == DType::bf16)
      return {upload(converted<uint16_t>(values, [](float value) { return float_to_bf16(value); })), dtype};
    const Minifloat format = minifloat(dtype == DType::e4m3 ? Format::e4m3 : Format::e5m2);
    return {upload(converted<uint8_t>(values, [&](float value) { return encode(format, value); })), dtype};
  }

  std::vector<float> download(Output matrix) {
    std::vector<float> values(kRows * kCols);
    std::vector<uint16_t> halves(values.size());
    const bool is_wide = matrix.dtype == DType::f32;
    copy(is_wide ? static_cast<void*>(values.data()) : halves.data(), matrix.data,
         values.size() * size_of(matrix.dtype));
    return is_wide ? values : converted<float>(halves, [](uint16_t bits) { return bf16_to_float(bits); });
  }

 private:
  template <typename To, typename From, typename Convert>
  static std::vector<To> converted(const std::vector<From>& values, Convert convert) {
    std::vector<To> out(values.size());
    for (size_t i = 0; i < out.size(); ++i) out[i] = To(convert(values[i]));
    return out;
  }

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
  explicit Trial(const Case& tried) : case_(tried) {}

  // Returns the largest error that is over the limit, as a share of its row's largest value; or else 0.
  float error_of(Path path) {
    const auto uses = [&](int use) { return (case_.uses & use) != 0; };
    GemmArgs args{}, plain{};
    make_operand(case_.a, kRows, args.a, plain.a);
    make_operand(case_.b, kCols, args.b, plain.b);
    args.depth = kDepth;
    args.alpha = 0.5f;
    args.promote = uses(kPromote);
    args.spare_processors = uses(kFewProcessors) ? INT32_MAX : 0;
    if (uses(kBias)) args.bias = input(kCols, DType::bf16);
    if (uses(kDge)) args.dge = {input(kRows * kCols, DType::bf16), scales(kCols), false, 5.f, 3.f};
    const std::vector<float> addend = on_grid(kRows * kCols), unwritten(kRows * kCols, quiet_nan());
    args.out = bench_.upload(uses(kInPlace) ? addend : unwritten, case_.out);
    if (uses(kAddend | kInPlace)) {
      args.addend = {(uses(kInPlace) ? args.out : bench_.upload(addend, case_.out)).data, case_.out};
    }

    GemmArgs reference = args;
    reference.a = plain.a, reference.b = plain.b;
    reference.out = bench_.upload(unwritten, DType::f32);
    if (path == Path::groups) {
      for (const GemmArgs& group : in_groups(reference)) multiply_in_fp32(bench_.context(), group);
      multiply_in_one_launch(bench_.context(), in_groups(args));
    } else {
      multiply_in_fp32(bench_.context(), reference);
      if (multiply_by(path, bench_.context(), args) < kRows) throw std::runtime_error("it has no algorithm");
    }
    return largest_error(bench_.download(args.out), bench_.download(reference.out));
  }

 private:
  // They differ in their rows and in their depth, as experts do.
  static std::vector<GemmArgs> in_groups(const GemmArgs& args) {
    std::vector<GemmArgs> groups{rows_of(args, 0, 1), rows_of(args, 1, 5), rows_of(args, 6, kRows - 6)};
    groups[1].depth = 16;
    return groups;
  }

  uint32_t draw() { return scramble(++draws_); }

  // e2m1's values, which every dtype holds, and whose sums at this depth even Hopper keeps.
  std::vector<float> on_grid(int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = decode(minifloat(Format::e2m1), draw() % 16);
    return values;
  }

  Input input(int64_t count, DType dtype) { return {bench_.upload(on_grid(count), dtype).data, dtype}; }

  Factors scales(int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = 1.1f + float(draw() % 64) / 64;
    return {bench_.upload(values), count > 1};
  }

  void make_operand(DType dtype, int64_t rows, Operand& tried, Operand& plain) {
    const Factors factors = scales(case_.uses & kRowScales ? rows : 1);
    std::vector<float> values = on_grid(rows * kDepth);
    tried = dtype == DType::e2m1
                ? packed_operand(pack(values, rows), factors)
                : Operand{{bench_.upload(values, dtype).data, dtype}, rows, kDepth, false, factors};
    plain = {{bench_.upload(values), DType::f32}, rows, kDepth, false, factors};
  }

  // As records, with a scale for each block that `values` is multiplied by. Row 1's scales are subnormal.
  Packed pack(std::vector<float>& values, int64_t rows) {
    constexpr int64_t kRecordBytes = round_up(kDepth / 2 + kBlocks, 16);
    std::vector<uint8_t> records(rows * kRecordBytes);
    for (int64_t i = 0; i < rows * kDepth; ++i) {
      const int64_t row = i / kDepth, col = i % kDepth;
      uint8_t &pair = records[row * kRecordBytes + col / 2],
              &scale = records[row * kRecordBytes + kDepth / 2 + col / 16];
      pair |= encode(minifloat(Format::e2m1), values[i]) << col % 2 * 4;
      if (col % 16 == 0) scale = uint8_t(row == 1 ? 1 + draw() % 7 : 40 + draw() % 24);
      values[i] *= decode(minifloat(Format::e4m3), scale);
    }
    Packed out{Format::nvfp4, Granularity::block, rows, kDepth, bench_.upload(records)};
    out.scales = out.codes + kDepth / 2;
    out.record_bytes = kRecordBytes;
    return out;
  }

  float largest_error(const std::vector<float>& got, const std::vector<float>& wanted) const {
    // A bf16 output may be rounded twice.
    const float rounding = case_.out == DType::bf16 ? 0x1p-7f : 0.f;
    float worst = 0.f;
    for (int64_t start = 0; start < kRows * kCols; start += kCols) {
      float peak = 0.f;
      for (int64_t i = start; i < start + kCols; ++i) peak = std::fmax(peak, std::fabs(wanted[i]));
      for (int64_t i = start; i < start + kCols; ++i) {
        const float error = std::fabs(got[i] - wanted[i]);
        if (std::isnan(error)) return error;
        if (error > rounding * std::fabs(wanted[i]) + 0x1p-9f * peak) worst = std::fmax(worst, error / peak);
      }
    }
    return worst;
  }

  const Case case_;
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
    } catch (const std::runtime_error& error) {
      return std::string("for its ") + tried.name + ", " + error.what();
    }
  }
  return "";
}

}  // namespace fp4::gpu
