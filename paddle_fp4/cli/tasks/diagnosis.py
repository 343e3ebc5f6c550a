"""What `doctor` can learn only with Paddle loaded."""

from __future__ import annotations

from typing import Any

import paddle

import paddle_fp4 as fp4
from paddle_fp4 import comm, ops
from paddle_fp4.cli.tasks.verification import verify
from paddle_fp4.cli.worker import Worker
from paddle_fp4.core import payoff
from paddle_fp4.core.recipe import parse
from paddle_fp4.nn import quality
from paddle_fp4.ops.select import accelerator
from paddle_fp4.paddle_api.cpu_fleet import let_ranks_leave_in_any_order

# Two FP4 operands give about 16 dB on normal values; a broken kernel gives 0 dB or less.
_LEAST_SNR_DB = 12.0


def run(asked: dict[str, Any], worker: Worker) -> dict[str, Any]:
    if paddle.distributed.get_world_size() > 1:
        let_ranks_leave_in_any_order()
        paddle.distributed.init_parallel_env()
    worker.progress("checking the kernels")
    paddle.seed(0)
    layer, x = fp4.Linear(256, 128, recipe="fp4"), paddle.randn([64, 256])
    snr = quality.snr_db(x @ layer.weight, layer(x))
    device = paddle.get_device()
    if device.startswith("gpu"):
        major, minor = paddle.device.cuda.get_device_capability()
        device += f" ({paddle.device.cuda.get_device_name()}, sm_{major}{minor})"
    custom = paddle.device.get_all_custom_device_type() or []
    problems = [] if snr > _LEAST_SNR_DB else ["An FP4 layer's output is wrong. Reinstall the package."]
    checks = verify(worker) if asked["verify"] else []
    problems += [f"{row['name']} differs from the CPU's: {row['fault']}." for row in checks if row["fault"]]
    multiplies = accelerator()
    return {
        "build": f"CUDA {paddle.version.cuda()}"
        if paddle.is_compiled_with_cuda()
        else ", ".join(["CPU", *custom]),
        "device": device,
        "kernels": dict(ops.describe()),
        "backends": dict(comm.describe()),
        "self_test_snr_db": snr,
        **({"fastest_recipe": payoff.fastest_recipe(multiplies)} if multiplies else {}),
        "notes": payoff.cost_notes(multiplies, [parse(asked["recipe"])]),
        "checks": checks,
        "problems": problems,
    }
