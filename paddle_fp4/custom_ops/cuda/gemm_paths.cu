#include <strings.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>

#include "cublaslt.h"
#include "gemm_paths.h"
#include "runtime.cuh"

namespace fp4::gpu {
namespace {

bool is_one_of(const char* value, std::initializer_list<const char*> words) {
  return std::any_of(words.begin(), words.end(),
                     [&](const char* word) { return strcasecmp(value, word) == 0; });
}

const char* variable(const char* name) { return std::getenv(name) ? std::getenv(name) : ""; }

bool fp8_is_turned_off() {
  const char* value = variable("PADDLE_FP4_NO_FP8");
  if (is_one_of(value, {"1", "true", "on", "yes"})) return true;
  if (is_one_of(value, {"", "0", "false", "off", "no"})) return false;
  throw std::invalid_argument(std::string("PADDLE_FP4_NO_FP8=") + value + " is not a boolean. Use 1 or 0.");
}

bool is_cublaslt(Path path) { return path == Path::cublaslt_fp4 || path == Path::cublaslt_fp8; }

std::string name_of(Path path) {
  if (is_cublaslt(path)) return path == Path::cublaslt_fp4 ? "cuBLASLt's FP4 GEMM" : "cuBLASLt's FP8 GEMM";
  if (path == Path::groups) return "CUTLASS's grouped GEMM";
  return path == Path::hopper ? "CUTLASS's FP8 GEMM" : "CUTLASS's 16-bit GEMM";
}

struct Verdict {
  std::string fault;  // empty if there is none
  double milliseconds;
  bool is_postponed = false;  // the check found no memory
};

Verdict examine(Path path) try {
  if (is_cublaslt(path)) {
    if (auto reason = cublaslt::why_unavailable(path == Path::cublaslt_fp4); !reason.empty())
      return {reason, 0};
  }
  const auto start = std::chrono::steady_clock::now();
  const std::string error = self_check(path);
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  if (error.empty()) return {"", time.count()};
  const std::string library = is_cublaslt(path)
                                  ? cublaslt::name()
                                  : "the build with CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
                                        std::to_string(CUDART_VERSION % 1000 / 10);
  return {library + " failed the self-check: " + error, time.count()};
} catch (const OutOfMemory& error) {
  return {std::string("its self-check found no free memory (") + error.what() + ")", 0, true};
}

std::mutex verdicts_mutex;
std::map<std::pair<int, Path>, Verdict> verdicts;

Verdict verdict_on(Path path) {
  const std::lock_guard<std::mutex> lock(verdicts_mutex);
  const std::pair key(current_gpu(), path);
  if (const auto found = verdicts.find(key); found != verdicts.end()) return found->second;
  const Verdict verdict = examine(path);
  if (verdict.is_postponed) {
    warn_once("memory", "paddle_fp4 can't use " + name_of(path) + " on " + gpu_name() + " yet, since " +
                            verdict.fault + ". A slower GEMM takes its place until the check can run.");
    return verdict;
  }
  if (!verdict.fault.empty()) {
    warn_once(name_of(path), "paddle_fp4 does not use " + name_of(path) + " on " + gpu_name() + ", since " +
                                 verdict.fault + ". A slower GEMM takes its place.");
  }
  return verdicts[key] = verdict;
}

bool may_be_sound(Path path) {
  const Verdict verdict = verdict_on(path);
  return verdict.fault.empty() || verdict.is_postponed;
}

// The paths that take FP4 operands, and FP8 ones: each the first that is fit.
std::vector<Path> paths_in_use(bool (*is_fit)(Path)) {
  std::vector<Path> used;
  for (const Path path : gemm_paths()) {
    if (!is_fit(path)) continue;
    used.push_back(path);
    if (path != Path::cublaslt_fp4) break;
  }
  return used;
}

bool contains(const std::vector<Path>& paths, Path path) {
  return std::count(paths.begin(), paths.end(), path);
}

}  // namespace

std::vector<Path> gemm_paths() {
  const int sm = compute_capability();
  const bool has_cutlass = sm / 10 == 9 && has_hopper_kernels(), has_cublaslt = sm >= 89;
  const char* const choice = variable("PADDLE_FP4_GEMM");
  const bool wants_cublaslt = is_one_of(choice, {"cublaslt"}), wants_16_bits = is_one_of(choice, {"16bit"});
  if (!(is_one_of(choice, {"", "auto"}) || wants_16_bits || (wants_cublaslt && has_cublaslt) ||
        (is_one_of(choice, {"cutlass"}) && has_cutlass))) {
    throw std::invalid_argument(std::string("PADDLE_FP4_GEMM=") + choice + " is not a GEMM of " + gpu_name() +
                                ". It may be: auto, " + (has_cutlass ? "cutlass, " : "") +
                                (has_cublaslt ? "cublaslt, " : "") + "16bit.");
  }
  if (fp8_is_turned_off() || wants_16_bits || !has_cublaslt) return {Path::ampere};
  if (sm >= 100) return {Path::cublaslt_fp4, Path::cublaslt_fp8, Path::ampere};
  if (!has_cutlass) return {Path::cublaslt_fp8, Path::ampere};
  if (wants_cublaslt) return {Path::cublaslt_fp8, Path::hopper, Path::ampere};
  return {Path::hopper, Path::cublaslt_fp8, Path::ampere};
}

bool is_sound(Path path) { return verdict_on(path).fault.empty(); }

void reset_gemm_paths() {
  const std::lock_guard<std::mutex> lock(verdicts_mutex);
  verdicts.clear();
}

// The answer is kept for good, and any path takes any operand, so a postponed check counts as passed.
TensorCoreFormats multiplies() {
  const std::vector<Path> used = paths_in_use(may_be_sound);
  const bool by_library = contains(used, Path::cublaslt_fp8);
  return {contains(used, Path::cublaslt_fp4), by_library || contains(used, Path::hopper), !by_library};
}

std::string describe_gemm() {
  const std::vector<Path> used = paths_in_use(is_sound);
  std::string text = contains(used, Path::cublaslt_fp4) ? cublaslt::name() + " FP4 GEMM, " : "";
  text += contains(used, Path::cublaslt_fp8) ? cublaslt::name() + " FP8 GEMM"
          : contains(used, Path::hopper)     ? "CUTLASS FP8 GEMM"
          : contains(used, Path::ampere)     ? "CUTLASS 16-bit GEMM"
                                             : "fp32 GEMM";
  if (gemm_paths().size() == 1 && compute_capability() >= 89) {
    text += fp8_is_turned_off() ? ", as PADDLE_FP4_NO_FP8 asks" : ", as PADDLE_FP4_GEMM asks";
  } else if (compute_capability() / 10 == 9 && !has_hopper_kernels()) {
    text += "; CUTLASS's FP8 kernels need an install with nvcc 12 or later";
  }
  double milliseconds = 0;
  for (const Path path : gemm_paths()) {
    const Verdict verdict = verdict_on(path);
    milliseconds += verdict.milliseconds;
    if (verdict.fault.empty() && path != Path::cublaslt_fp4) break;
    if (!verdict.fault.empty() && text.find(verdict.fault) == std::string::npos) text += "; " + verdict.fault;
  }
  return text + "; checked in " + std::to_string(int64_t(milliseconds) + 1) + " ms";
}

}  // namespace fp4::gpu
