"""The sizes of the benchmarked linears. It imports no torch, so that benchmarks.traffic needs none."""

# Tokens, in, out: Llama-3-8B's four linears, and one of a 70B model's shards.
SHAPES = [
    (8192, 4096, 6144),
    (8192, 4096, 4096),
    (8192, 4096, 28672),
    (8192, 14336, 4096),
    (16384, 8192, 7168),
]
