// The fp32 GEMM, on CUDA cores: tensor cores would round its operands to 10 bits.
#include "epilogue.cuh"

namespace fp4::gpu {
namespace {

constexpr int kThreads = 256, kThreadsAcross = 16, kTileDepth = 2 * kChunk;

// An operand's tile, with K outermost.
struct alignas(16) Panel {
  float values[kTileDepth][kGemmTile];

  // A thread's 8 rows are two runs of 4, so that a warp's reads have no bank conflicts.
  static FP4_DEVICE int row_of(int thread, int i) { return i / 4 * (kGemmTile / 2) + thread * 4 + i % 4; }

  static FP4_DEVICE Chunk<float> read(const Operand& operand, int64_t first_row, int64_t start,
                                      int64_t depth) {
    const int64_t row = first_row + threadIdx.x % kGemmTile;
    const int64_t at = start + threadIdx.x / kGemmTile * kChunk;
    if (row >= operand.rows || at >= depth) return {};
    return load_chunk(static_cast<const float*>(operand.values.data) + row * operand.stride + at,
                      count_before(depth, at));
  }

  FP4_DEVICE void write(const Chunk<float>& chunk) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values[threadIdx.x / kGemmTile * kChunk + i][threadIdx.x % kGemmTile] = from_bits(chunk.words[i]);
    }
  }
};

union Storage {
  Panel panels[2];
  StagedSums staged;
};

__global__ void __launch_bounds__(kThreads, 1) multiply_tile(const __grid_constant__ GemmArgs args) {
  Storage& storage = shared<Storage>();
  const TileOrigin origin = gemm_tile_origin(args);
  const int down = threadIdx.x / kThreadsAcross, across = threadIdx.x % kThreadsAcross;
  Values sums[kChunk] = {};
  Chunk<float> a = Panel::read(args.a, origin.row, 0, args.depth);
  Chunk<float> b = Panel::read(args.b, origin.col, 0, args.depth);
  for (int64_t start = 0; start < args.depth; start += kTileDepth) {
    storage.panels[0].write(a);
    storage.panels[1].write(b);
    __syncthreads();
    a = Panel::read(args.a, origin.row, start + kTileDepth, args.depth);
    b = Panel::read(args.b, origin.col, start + kTileDepth, args.depth);
#pragma unroll 4
    for (int k = 0; k < kTileDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kChunk * kChunk; ++i) {
        const int row = i / kChunk, col = i % kChunk;
        sums[row][col] += storage.panels[0].values[k][Panel::row_of(down, row)] *
                          storage.panels[1].values[k][Panel::row_of(across, col)];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kChunk * kChunk; ++i) {
    const int row = Panel::row_of(down, i / kChunk), col = Panel::row_of(across, i % kChunk);
    storage.staged.strips[row / kStripRows].sums[row % kStripRows][col] = sums[i / kChunk][i % kChunk];
  }
  write_tile(args, storage.staged, origin);
}

}  // namespace

void multiply_in_fp32(const Context& context, const GemmArgs& args) {
  launch(context, {gemm_tiles(args), kThreads, sizeof(Storage)}, multiply_tile, args);
}

}  // namespace fp4::gpu
