"""Traces a Python function once into a program of op calls, which native code then replays.

`pytree` separates tensors from the containers that hold them, `tracer` writes the program, and `programs`
caches and replays it.
"""
