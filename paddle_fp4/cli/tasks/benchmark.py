"""The work of `bench`. The variants take turns, step by step, so that a busy moment slows them all alike."""

from __future__ import annotations

import functools
import statistics
import time
from typing import Any, NamedTuple

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

from paddle_fp4.cli.memory import measure_kept
from paddle_fp4.cli.tasks import Worker
from paddle_fp4.core.meter import meter
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations import patches
from paddle_fp4.integrations.convert import convert_under
from paddle_fp4.nn import quality
from paddle_fp4.paddle_api.memory import allocated_bytes, peak_bytes, reset_peak

_WARM_UP_STEPS = 2


def run(request: dict[str, Any], worker: Worker) -> dict[str, Any]:
    ranks, tokens, hidden, width = (request[key] for key in ("nproc", "tokens", "hidden", "intermediate"))
    device = paddle.get_device().partition(":")[0]
    dtype = "float32" if device == "cpu" else "bfloat16"
    if ranks > 1:
        patches.enable_fleet_on_cpu()
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"mp_degree": ranks, "dp_degree": 1, "pp_degree": 1}
        fleet.init(is_collective=True, strategy=strategy)
    paddle.seed(worker.rank)
    x, grad = (paddle.randn([tokens // ranks, hidden]).astype(dtype) for _ in range(2))
    paddle.set_default_dtype(dtype)

    stock = _build_pair(ranks, hidden, width)
    pairs: dict[tuple[str, str | None], Any] = {("paddle", None): stock}
    for label, fp4_keys in request["variants"].items():
        for backend in request["backends"]:
            pair = pairs[label, backend if ranks > 1 else None] = _build_pair(ranks, hidden, width)
            pair.set_state_dict(stock.state_dict())
            settings = Settings.parse(fp4_keys if backend == "auto" else fp4_keys | {"fp4_comm": backend})
            convert_under(settings, pair)

    rows = []
    expected = _step(stock, x, grad).output
    for (label, backend), pair in pairs.items():
        meter.reset()
        output, saved_bytes = measure_kept(pair, functools.partial(pair, _leaf(x)))
        output.backward(grad)
        row = {"layers": label, "backend": backend, "snr_db": quality.snr_db(expected, output)}
        row |= {"saved_bytes": saved_bytes, "gathered_bytes": meter.gathered_bytes}
        row |= {"sent_bytes": meter.sent_bytes}
        rows.append(row | {"peak_bytes": _peak_bytes_of_step(pair, x, grad)})
    # Paddle's own layers send four matrices as they are: an all-gather and a reduce-scatter each way.
    matrix_bytes = tokens * hidden * x.element_size() if ranks > 1 else 0
    rows[0] |= {"snr_db": None, "gathered_bytes": matrix_bytes}
    rows[0] |= {"sent_bytes": 4 * matrix_bytes * (ranks - 1) // ranks}

    rounds = []
    for _ in range(_WARM_UP_STEPS + request["repeats"]):
        rounds.append([_step(pair, x, grad).seconds for pair in pairs.values()])
        worker.progress("round", len(rounds), _WARM_UP_STEPS + request["repeats"])
    medians = [statistics.median(times) for times in zip(*rounds[_WARM_UP_STEPS:], strict=True)]
    for row, seconds in zip(rows, medians, strict=True):
        row |= {"milliseconds": 1000 * seconds, "speed": medians[0] / seconds}
    return {"device": device, "dtype": dtype, "rows": rows}


def _build_pair(ranks: int, hidden: int, width: int) -> paddle.nn.Sequential:
    if ranks == 1:
        return paddle.nn.Sequential(
            paddle.nn.Linear(hidden, width, bias_attr=False), paddle.nn.Linear(width, hidden, bias_attr=False)
        )
    return paddle.nn.Sequential(
        sequence.ColumnSequenceParallelLinear(hidden, width, has_bias=False, gather_output=False),
        sequence.RowSequenceParallelLinear(width, hidden, has_bias=False, input_is_parallel=True),
    )


def _leaf(x: paddle.Tensor) -> paddle.Tensor:
    x = x.detach()
    x.stop_gradient = False
    return x


class _TimedStep(NamedTuple):
    output: paddle.Tensor
    seconds: float


def _step(pair: paddle.nn.Layer, x: paddle.Tensor, grad: paddle.Tensor) -> _TimedStep:
    x = _leaf(x)
    pair.clear_gradients(set_to_zero=False)
    _synchronize()
    start = time.perf_counter()
    output = pair(x)
    output.backward(grad)
    _synchronize()
    return _TimedStep(output.detach(), time.perf_counter() - start)


def _peak_bytes_of_step(pair: paddle.nn.Layer, x: paddle.Tensor, grad: paddle.Tensor) -> int:
    """A step's peak memory beyond the weights and the inputs, which are the same for every variant."""
    pair.clear_gradients(set_to_zero=False)
    before = allocated_bytes()
    reset_peak()
    _step(pair, x, grad)
    return peak_bytes() - before


def _synchronize() -> None:
    if paddle.distributed.get_world_size() > 1:
        paddle.distributed.barrier()
    if paddle.get_device() != "cpu":
        paddle.device.synchronize()
