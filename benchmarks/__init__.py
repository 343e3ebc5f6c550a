"""Benchmarks that print Markdown tables. Run one as a module: python -m benchmarks.cpu."""
