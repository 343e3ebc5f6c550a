"""`rank.py KERNELS COMMAND...`: makes this rank's device ready, then runs the command."""

import os
import sys

import paddle

from harness.forking import run_as_main


def use_native_cpu_kernels() -> None:
    """The device's memory is the host's, so the CPU's kernels can work on its tensors."""
    from paddle_fp4.core import devices, library
    from paddle_fp4.ops import native, select

    assert hasattr(select, "_load")
    select._load = lambda device: native.native_ops("cpu")
    # The binding names such a tensor's device "custom".
    kernels = library.library_path(f"cpu_{devices.supported_instruction_sets()[-1]}")
    library.load_device("custom", kernels, devices.find_onednn())
    # The device learns which stream computes from its own kernels, and ours go past it.
    paddle.zeros([1]).exp()


if __name__ == "__main__":
    # A forked rank still has the device that its parent chose.
    paddle.set_device(f"npu:{paddle.distributed.get_rank()}")
    if sys.argv[1] == "native":
        use_native_cpu_kernels()
    try:
        run_as_main(sys.argv[2:])
    except SystemExit as ending:
        if ending.code:
            raise
    paddle.device.synchronize()  # Other ranks may be waiting for what is still queued here.
    if os.environ["NPU_SIM_TEARDOWN"] == "0":
        os._exit(0)
