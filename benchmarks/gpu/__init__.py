"""The benchmarks for a GPU. They need torch and no Paddle."""
