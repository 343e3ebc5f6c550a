"""The stand-in for cuBLASLt refuses what NVIDIA's manual rules out, so that passing it means something."""

import ctypes

import numpy as np
import pytest

from tests.gpu.devices import build_cublaslt_stand_in, journal

F32, F16, BF16, E4M3, E5M2, E2M1 = 0, 2, 14, 28, 29, 33
TRANSA, TRANSB, EPILOGUE, BIAS, SCALE_A, SCALE_B = 3, 4, 7, 8, 17, 18
FAST_ACCUM, BIAS_TYPE, MODE_A, MODE_B = 25, 26, 31, 32
MEMORY = np.zeros(1 << 14, np.uint8)
ZEROS = MEMORY.ctypes.data + -MEMORY.ctypes.data % 256
ONE, POINTER = ctypes.c_int32(1), ctypes.c_void_p(ZEROS)
FP4 = {"a": E2M1, "b": E2M1, "attributes": {MODE_A: ONE, MODE_B: ONE, SCALE_A: POINTER, SCALE_B: POINTER}}
WITH_BIAS = {EPILOGUE: ctypes.c_uint32(4), BIAS: POINTER}


def attempt(a=E4M3, b=E4M3, d=BF16, m=8, k=32, ld=32, attributes=None, offset=0, workspace=0):
    """Go through a product of zeros, as far as the first refusal. Return the journal's last line."""
    library = ctypes.CDLL(str(build_cublaslt_stand_in()))

    def call(name, *arguments):
        wide = (ctypes.c_int64(x) if isinstance(x, int) else x for x in arguments)
        if getattr(library, f"cublasLt{name}")(*wide):
            raise StopIteration

    def create(name, *arguments):
        call(f"{name}Create", ctypes.byref(made := ctypes.c_void_p()), *arguments)
        return made

    how, result, count = create("MatmulDesc", 68, F32), (ctypes.c_uint64 * 12)(), ctypes.c_int()
    left, right, out = (create("MatrixLayout", *x) for x in [(a, k, m, ld), (b, k, 3, ld), (d, m, 3, m)])
    try:
        for attribute, value in ({TRANSA: ONE} | (attributes or {})).items():
            call("MatmulDescSetAttribute", how, attribute, ctypes.byref(value), ctypes.sizeof(value))
        wishes = create("MatmulPreference")
        call("MatmulAlgoGetHeuristic", 0, how, left, right, out, out, wishes, 1, result, ctypes.byref(count))
        matrices = ZEROS + offset, left, ZEROS, right, ZEROS, ZEROS, out, ZEROS + 4096, out
        call("Matmul", 0, how, ZEROS, *matrices, result, workspace, 0, 0)
    except StopIteration:
        pass
    return journal()[-1]


@pytest.mark.parametrize(
    ("sm", "version", "how", "outcome"),
    [
        (89, 120103, {}, "e4m3 e4m3 bf16"),
        (100, 120800, FP4, "e2m1 e2m1 bf16"),
        (80, 130300, {}, "a card with"),
        (90, 130300, FP4, "a card with"),
        (89, 120100, {}, "a version for this card"),
        (100, 120604, {}, "a version for this card"),
        (120, 120803, FP4, "12.8 Update 1"),
        (100, 120604, FP4, "an attribute of this version"),
        (100, 130300, {"a": E5M2, "b": E5M2}, "e4m3 on one side"),
        (100, 130300, FP4 | {"b": E4M3}, "two FP8 or two FP4"),
        (100, 130300, FP4 | {"d": F16}, "no f16 from FP4"),
        (100, 130300, FP4 | {"attributes": {}}, "the scale mode"),
        (100, 130300, FP4 | {"attributes": {MODE_A: ONE, MODE_B: ONE}}, "a pointer to block scales"),
        (100, 130300, FP4 | {"attributes": FP4["attributes"] | {FAST_ACCUM: ctypes.c_int8(1)}}, "FP8 only"),
        (100, 130300, FP4 | {"k": 16}, "whole 16-byte words"),
        (89, 130300, {"attributes": {FAST_ACCUM: ONE}}, "the attribute's size"),
        (89, 130300, {"attributes": {MODE_A: ctypes.c_int32(3)}}, "the scale mode"),
        (89, 130300, {"attributes": {TRANSA: ctypes.c_int32(0)}}, "the TN layout"),
        (89, 130300, {"attributes": {TRANSB: ONE}}, "the TN layout"),
        (89, 130300, {"k": 24}, "whole 16-byte words"),
        (89, 130300, {"ld": 40}, "whole 16-byte words"),
        (89, 130300, {"m": 12}, "whole 16-byte words"),
        (89, 130300, {"attributes": {SCALE_B: ctypes.c_void_p(ZEROS + 4)}}, "scales on 16 bytes"),
        (89, 130300, {"d": F32, "attributes": WITH_BIAS | {BIAS_TYPE: ctypes.c_int32(F32)}}, "the bias type"),
        (89, 130300, {"offset": 16}, "the promised alignment"),
        (89, 130300, {"workspace": ZEROS + 128}, "on 256 bytes"),
    ],
)
def test_the_stand_in(monkeypatch, sm, version, how, outcome):
    monkeypatch.setenv("EMULATED_SM", str(sm))
    monkeypatch.setenv("EMULATED_CUBLAS", str(version))
    line = attempt(**how)
    assert outcome in line and line.startswith("refused") != outcome.endswith("bf16")
