// The part of cuBLASLt's binary interface that is used, so that the build needs none of its headers.
// tests/gpu/cublaslt/declarations.cc compares each line with NVIDIA's cublasLt.h.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace fp4::gpu::cublaslt {

using Status = int32_t;
constexpr Status kSuccess = 0, kAllocationFailed = 3, kNotSupported = 15;

enum Type : int32_t { kF32 = 0, kF16 = 2, kBf16 = 14, kE4m3 = 28, kE5m2 = 29, kE2m1 = 33 };
constexpr int32_t kComputeF32 = 68, kTransposed = 1, kPointersOnDevice = 1, kScalesOf16InE4m3 = 1;
constexpr uint32_t kEpilogueBias = 4, kReduceInComputeType = 2;

// An attribute's number, and the type of its value. The library refuses a value of another size.
template <typename T>
struct Attribute {
  using Value = T;
  int32_t number;
};

// Attributes of a matmul descriptor.
constexpr Attribute<int32_t> kPointerMode{2}, kOperationA{3}, kProcessors{15}, kBiasType{26}, kScaleModeA{31},
    kScaleModeB{32};
constexpr Attribute<uint32_t> kEpilogue{7};
constexpr Attribute<const void*> kBias{8}, kScaleA{17}, kScaleB{18};
constexpr Attribute<int8_t> kFastSums{25};
// Attributes of a preference. The alignments are those of A, B, C and D.
constexpr Attribute<uint64_t> kWorkspaceLimit{1};
constexpr Attribute<uint32_t> kReductions{3}, kAlignments[] = {{5}, {6}, {7}, {8}};
// Attributes of an algorithm.
constexpr Attribute<int32_t> kAlgorithmId{0}, kDepthSplits{2};

struct Algorithm {
  uint64_t data[8];
};

struct Candidate {
  Algorithm algorithm;
  size_t workspace_bytes;
  Status state;
  float waves;
  int32_t reserved[4];
};

// Each function's name after "cublasLt", and its type. Handles and descriptors are opaque.
#define FP4_FOR_EACH_CUBLASLT_FUNCTION(X)                                                                   \
  X(GetVersion, size_t())                                                                                   \
  X(GetStatusName, const char*(Status))                                                                     \
  X(Create, Status(void**))                                                                                 \
  X(MatmulDescCreate, Status(void**, int32_t, Type))                                                        \
  X(MatmulDescSetAttribute, Status(void*, int32_t, const void*, size_t))                                    \
  X(MatmulDescDestroy, Status(void*))                                                                       \
  X(MatrixLayoutCreate, Status(void**, Type, uint64_t, uint64_t, int64_t))                                  \
  X(MatrixLayoutDestroy, Status(void*))                                                                     \
  X(MatmulPreferenceCreate, Status(void**))                                                                 \
  X(MatmulPreferenceSetAttribute, Status(void*, int32_t, const void*, size_t))                              \
  X(MatmulPreferenceDestroy, Status(void*))                                                                 \
  X(MatmulAlgoGetHeuristic, Status(void*, void*, void*, void*, void*, void*, void*, int, Candidate*, int*)) \
  X(MatmulAlgoCheck, Status(void*, void*, void*, void*, void*, void*, const Algorithm*, Candidate*))        \
  X(MatmulAlgoConfigGetAttribute, Status(const Algorithm*, int32_t, void*, size_t, size_t*))                \
  X(Matmul, Status(void*, void*, const void*, const void*, void*, const void*, void*, const void*,          \
                   const void*, void*, void*, void*, const Algorithm*, void*, size_t, cudaStream_t))

}  // namespace fp4::gpu::cublaslt
