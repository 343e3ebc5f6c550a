"""Builds the native libraries with ninja. None of them includes or links a framework.

The CUDA library is built if nvcc is found. PADDLE_FP4_BUILD_CUDA=0 leaves it out, and 1 insists on it.
"""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pybind11

SOURCES = Path(__file__).resolve().parent / "paddle_fp4" / "custom_ops"
COMMON = ["-std=c++17", "-O3", "-DNDEBUG", f"-I{SOURCES / 'include'}", f"-I{SOURCES / 'ops'}"]
# No fused multiply-add, so that every device rounds alike. No trapping, so that selects vectorise.
HOST = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-trapping-math", "-Wall"]
X86_SETS = {
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mf16c", "-mprefer-vector-width=512"],
}
# Ada has an instruction for that, which sm_80's code does without. The other sources would gain nothing.
CONVERTING_TO_FP8 = ("cast", "expand_operand", "quantize", "quantize_blocks", "quantize_rows")


@dataclass(frozen=True)
class Library:
    name: str
    sources: list[Path]
    compile: Callable[[Path], list[str]]
    link: list[str]
    link_libraries: tuple[str, ...] = ("-ldl", "-lrt", "-lpthread")

    @property
    def file_name(self) -> str:
        if self.name == "ops":  # a Python extension, which the Paddle binding links to by its soname
            return f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
        return f"libpaddle_fp4_{self.name}.so"


def find(*patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(SOURCES.glob(pattern))]


def host_library(name: str, sources: list[Path], flags: list[str]) -> Library:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    # With only fp4_* exported, code built for one instruction set can't be linked into another's calls.
    link = [*compiler, "-shared", *flags, f"-Wl,--version-script={SOURCES / 'exports.map'}"]
    link.append(f"-Wl,-soname,libpaddle_fp4_{name}.so")
    return Library(name, sources, lambda _: [*compiler, *COMMON, *HOST, *flags], link)


def find_nvcc() -> str | None:
    wanted = os.environ.get("PADDLE_FP4_BUILD_CUDA", "")
    if wanted not in ("", "0", "1"):
        sys.exit(f"PADDLE_FP4_BUILD_CUDA={wanted} is not known. It may be 0 or 1.")
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    nvcc = None if wanted == "0" else shutil.which("nvcc") or shutil.which("nvcc", path=f"{home}/bin")
    if nvcc is None and wanted == "1":
        sys.exit("PADDLE_FP4_BUILD_CUDA=1, but there is no nvcc on the PATH or under CUDA_HOME.")
    return nvcc


def cutlass_includes() -> list[str]:
    package = importlib.util.find_spec("cutlass_library")
    if package is None or package.origin is None:
        sys.exit("CUDA needs CUTLASS: pip install nvidia-cutlass==4.2.0.0, or set PADDLE_FP4_BUILD_CUDA=0.")
    source = Path(package.origin).parent / "source"
    return [f"-I{source / 'include'}", f"-I{source / 'tools/util/include'}"]


def nvcc_release(nvcc: str) -> tuple[int, int]:
    text = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    if not (found := re.search(r"release (\d+)\.(\d+)", text)):
        sys.exit(f"`{nvcc} --version` names no release. Mend the toolkit, or set PADDLE_FP4_BUILD_CUDA=0.")
    return int(found[1]), int(found[2])


def gpu_targets(source: Path, release: tuple[int, int], card: int | None) -> list[str]:
    """Return a source's targets. A card runs the code of an earlier one of its major version."""
    if source.stem.endswith("_sm90"):
        return ["-gencode=arch=compute_90a,code=sm_90a"]
    if not re.search("__global__|FP4_DEVICE", source.read_text()):
        return ["-gencode=arch=compute_80,code=sm_80"]  # host code only
    ptx_of = {80: 80}  # for each machine code
    if source.stem in CONVERTING_TO_FP8:
        ptx_of[89] = 89
    if release >= (12, 0):
        ptx_of[90] = 90
    if release >= (12, 8):
        # Blackwell's code is assembled from Hopper's PTX, which spares two passes of the compiler.
        ptx_of |= {100: 90, 120: 90}
    if card and (runnable := [sm for sm in ptx_of if sm // 10 == card // 10 and sm <= card]):
        return [f"-gencode=arch=compute_{ptx_of[max(runnable)]},code=sm_{max(runnable)}"]
    codes: dict[int, list[str]] = {}
    for sm, ptx in ptx_of.items():
        codes.setdefault(ptx, []).append(f"sm_{sm}")
    # Any later card compiles the newest PTX as it loads.
    codes[max(codes)].append(f"compute_{max(codes)}")
    return [f"-gencode=arch=compute_{arch},code=[{','.join(names)}]" for arch, names in codes.items()]


def cuda_library(nvcc: str, card: int | None = None) -> Library:
    release = nvcc_release(nvcc)
    named = f"{nvcc} is CUDA {release[0]}.{release[1]}"
    if release < (11, 8):
        sys.exit(f"{named}, and the kernels need 11.8 or later. Upgrade it, or set PADDLE_FP4_BUILD_CUDA=0.")
    sources = find("cuda/*.cu", "peer/*.cu")
    common = [*COMMON, "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    if release < (12, 0):
        print(
            f"warning: {named}, so the kernels are built for sm_80 and sm_89 only. Hopper then multiplies "
            "through cuBLASLt; for its own, faster kernels, install with CUDA 12 or later.",
            file=sys.stderr,
        )
    if release < (12, 0) or card not in (None, 90):
        sources = [source for source in sources if not source.stem.endswith("_sm90")]
        common.append("-DFP4_WITHOUT_HOPPER")

    def compile_command(source: Path) -> list[str]:
        arithmetic = cutlass_includes() if source.stem.startswith("gemm") else ["--fmad=false"]
        return [nvcc, *common, *gpu_targets(source, release, card), *arithmetic]

    link = [nvcc, "-shared", "-cudart=static", "-arch=sm_80"]
    link.append(f"-Xlinker=--version-script={SOURCES / 'exports.map'}")
    return Library("cuda", sources, compile_command, link)


def libraries(card: int | None) -> list[Library]:
    python = ["-O2", "-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    found = [host_library("ops", find("ops/*.cc", "peer/*.cc", "python/*.cc"), python)]
    sets = {"baseline": [], **(X86_SETS if platform.machine() == "x86_64" else {})}
    for name, flags in sets.items():
        named = f'-DFP4_INSTRUCTION_SET="{name}"'
        found.append(host_library(f"cpu_{name}", find("cpu/*.cc"), ["-fopenmp", named, *flags]))
    if (nvcc := find_nvcc()) and find("cuda/*.cu"):
        found.append(cuda_library(nvcc, card))
    return found


def ninja_file(wanted: list[Library]) -> str:
    def command(words: list[str]) -> str:
        return shlex.join(words).replace("$", "$$")

    lines = [
        "rule compile\n  command = $run -MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = gcc",
        "  description = compile $out",
        "rule link\n  command = $run $in $libraries -o $out\n  description = link $out",
    ]
    for library in wanted:
        objects = [f"{library.name}/{source.parent.name}_{source.name}.o" for source in library.sources]
        for source, target in zip(library.sources, objects, strict=True):
            path = str(source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
            lines.append(f"build {target}: compile {path}\n  run = {command(library.compile(source))}")
        lines.append(f"build {library.file_name}: link {' '.join(objects)}\n  run = {command(library.link)}")
        lines.append(f"  libraries = {' '.join(library.link_libraries)}")
    return "\n".join(lines) + "\n"


def build(work: Path, destination: Path, card: int | None = None) -> None:
    """With `card`, a compute capability such as 90, the CUDA library has only the code that it would run."""
    ninja = shutil.which("ninja") or sys.exit("The build needs ninja: pip install ninja.")
    wanted = libraries(card)
    work.mkdir(parents=True, exist_ok=True)
    (work / "build.ninja").write_text(ninja_file(wanted))
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    subprocess.run([ninja, "-j", jobs], cwd=work, check=True)
    destination.mkdir(parents=True, exist_ok=True)
    for library in wanted:
        # A new file, not new bytes in the old one, which a running process may have mapped.
        (destination / library.file_name).unlink(missing_ok=True)
        shutil.copy2(work / library.file_name, destination)
