"""Prints the sizes that the cuBLASLt at a path accepts for each attribute that the product sets. No GPU."""

import ctypes
import sys

library = ctypes.CDLL(sys.argv[1])
for kind, arguments, attributes in [
    ("Desc", (68, 0), (2, 3, 7, 8, 15, 17, 18, 25, 26, 31, 32)),
    ("Preference", (), (1, 3, 5, 6, 7, 8)),
]:
    made, value = ctypes.c_void_p(), ctypes.c_uint64(1)
    assert getattr(library, f"cublasLtMatmul{kind}Create")(ctypes.byref(made), *arguments) == 0
    change = getattr(library, f"cublasLtMatmul{kind}SetAttribute")
    for attribute in attributes:
        sizes = [
            n for n in (1, 2, 4, 8) if change(made, attribute, ctypes.byref(value), ctypes.c_size_t(n)) == 0
        ]
        print(kind, attribute, sizes)
