"""The path under which earlier releases had `enable_cpu_fleet`."""

from paddle_fp4.paddle_api.cpu_fleet import enable_cpu_fleet

__all__ = ["enable_cpu_fleet"]
