#include "epilogue.h"

#include "functions.h"
#include "rows.h"

namespace fp4::cpu {

void apply_dge(const Dge& dge, int64_t row, int64_t col, int64_t cols, int64_t count,
               float* __restrict values) {
  if (!dge.weight.data) return;
  alignas(64) float weight_room[kRun], scale_room[kRun];
  const float* weights = view(dge.weight, row * cols + col, count, weight_room);
  const bool by_column = !dge.by_row && dge.scales.data && dge.scales.stride;
  if (!by_column) std::fill_n(scale_room, count, dge.scales[dge.by_row ? row : 0]);
  const float* scales = by_column ? dge.scales.data + col : scale_room;
  const float k = dge.k, limit = dge.limit;
  // As one loop, weight_dge is too long a dependency chain for the processor to overlap its iterations.
  alignas(64) float scaled[kRun], powers[kRun];
  for (int64_t i = 0; i < count; ++i) {
    scaled[i] = dge_scaled(weights[i], scales[i]);
    powers[i] = dge_distance(scaled[i]);
  }
  for (int64_t i = 0; i < count; ++i) powers[i] = dge_exponent(powers[i], k);
  for (int64_t i = 0; i < count; ++i) powers[i] = exp2_of(powers[i]);
  for (int64_t i = 0; i < count; ++i) values[i] *= dge_slope(scaled[i], powers[i], k, limit);
}

Epilogue::Epilogue(const GemmArgs& args, Workspace& workspace)
    : args_(args), column_scales_(workspace.take<float>(args.b.rows)) {
  std::fill_n(column_scales_, args.b.rows, 1.f);
  multiply(column_scales_, args.b.rows, args.b.scales, 0);
  if (!args.bias.data) return;
  bias_ = workspace.take<float>(args.b.rows);
  load(args.bias, 0, args.b.rows, bias_);
}

bool Epilogue::changes_nothing() const {
  const bool scales = args_.alpha != 1.f || args_.a.scales.data || args_.b.scales.data;
  return !scales && !args_.dge.weight.data && !bias_ && !args_.addend.data && args_.out.dtype == DType::f32;
}

void Epilogue::prefetch(int64_t row, int64_t col, int64_t count) const {
  const int64_t offset = row * args_.b.rows + col;
  prefetch_run(args_.dge.weight, offset, count);
  prefetch_run(args_.addend, offset, count);
  prefetch_run({args_.out.data, args_.out.dtype}, offset, count);
}

void Epilogue::finish(int64_t row, int64_t col, int64_t count, float* sums) const {
  // Short pieces, so that the prefetches are spread among the arithmetic.
  constexpr int64_t kPiece = 128, kRowsAhead = 2;
  for (int64_t first = 0; first < count; first += kPiece) {
    const int64_t length = std::min(kPiece, count - first);
    prefetch(row + kRowsAhead, col + first, length);
    finish_piece(row, col + first, length, sums + first);
  }
}

void Epilogue::finish_piece(int64_t row, int64_t col, int64_t count, float* sums) const {
  const int64_t cols = args_.b.rows;
  const float alpha = args_.alpha, row_scale = args_.a.scales[row];
  const float* scales = column_scales_ + col;
  for (int64_t i = 0; i < count; ++i) sums[i] = sums[i] * alpha * (row_scale * scales[i]);
  apply_dge(args_.dge, row, col, cols, count, sums);
  add(sums, count, {bias_, DType::f32}, col);
  add(sums, count, args_.addend, row * cols + col);
  const bool is_output =
      args_.out.dtype == DType::f32 && sums == static_cast<float*>(args_.out.data) + row * cols + col;
  if (!is_output) store(sums, count, args_.out, row * cols + col);
}

}  // namespace fp4::cpu
