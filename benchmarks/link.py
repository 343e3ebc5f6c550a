"""Two ranks in two network namespaces on a slow link, as Markdown. It needs root and iproute2.

python -m benchmarks.link [--plot FILE]

All is in bf16 at width 4096, under `fp4`. Each row sets the link's rate from this machine's own speed, so
that sending takes the stated share of the time. It takes about three minutes on two idle cores.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import paddle
from matplotlib.figure import Figure

import paddle_fp4 as fp4
from benchmarks.comm import REPORT, bytes_sent, pair_step, print_report, reporting, time_on_ranks
from benchmarks.figures import BLUE, GREY, LIGHT_BLUE
from benchmarks.tables import print_table
from harness.launcher import rank_environment
from paddle_fp4.paddle_api.cpu_fleet import let_ranks_leave_in_any_order

# Reserved for documentation. They exist only inside the two namespaces, which have no other link.
ADDRESSES = ("192.0.2.1", "192.0.2.2")
INTERFACE = "fp4link"
BACKENDS = ("collective", "pipelined")
TRAINING_STEPS = 12
WIDTH = 4096
PAIR_TOKENS, PAIR_HIDDEN = 1024, 2048
OPERATION_TOKENS, NARROW = 8192, 2048  # as Llama-3-8B's o_proj on two ranks
UNLIMITED = 50_000  # Mbit/s
FRAMING = 1514 / 1448  # the link's bytes for each of TCP's


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    names = [f"paddle-fp4-{os.getpid()}-{host}" for host in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip link add {INTERFACE} netns {names[0]} type veth peer name {INTERFACE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run(f"ip -n {name} address add {address}/24 dev {INTERFACE}")
            run(f"ip -n {name} link set {INTERFACE} up")
            run(f"ip -n {name} link set lo up")
        yield names


def run_on(hosts: list[str]) -> str:
    """Start one launcher in each namespace, as on two machines, and return rank 0's log."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        launchers = []
        for host, address in zip(hosts, ADDRESSES, strict=True):
            command = ["ip", "netns", "exec", host, sys.executable, "-m", "paddle.distributed.launch"]
            command += ["--nproc_per_node=1", f"--ips={','.join(ADDRESSES)}", f"--host={address}"]
            command += [f"--log_dir={folder}/{host}", str(Path(__file__).resolve())]
            env = rank_environment(
                {"GLOO_SOCKET_IFNAME": INTERFACE, "POD_IP": address, "MASTER_ADDR": ADDRESSES[0]}
            )
            sink = stack.enter_context(Path(folder, f"{host}.log").open("wb"))
            launchers.append(
                stack.enter_context(subprocess.Popen(command, env=env, stdout=sink, stderr=sink))
            )
            stack.callback(launchers[-1].terminate)
        if any(launcher.wait(1800) for launcher in launchers):
            sys.exit("\n".join(Path(folder, f"{host}.log").read_text()[-3000:] for host in hosts))
        return Path(folder, hosts[0], "workerlog.0").read_text()


def set_rate(mbit: float) -> int:
    """Set what this rank's end of the link sends in a second, to the least of what the ranks ask for."""
    agreed = paddle.to_tensor([round(mbit)], "int64")
    paddle.distributed.all_reduce(agreed, paddle.distributed.ReduceOp.MIN)
    run(f"tc qdisc replace dev {INTERFACE} root tbf rate {agreed.item()}mbit burst 128kb latency 200ms")
    return agreed.item()


def megabits_of(call: Callable[[], object]) -> float:
    call()  # the ranks' first call also compares their settings
    return bytes_sent(call) * FRAMING * 8 / 1e6


def pair_rows(group: object) -> Iterable[list[object]]:
    for sequence in (True, False):
        sizes = PAIR_TOKENS, WIDTH, PAIR_HIDDEN
        steps = {
            wire: pair_step(group, *sizes, sequence, recipe="fp4", backend="collective", wire=wire)
            for wire in (16, 8)
        }
        mbit = set_rate(UNLIMITED)
        megabits = megabits_of(steps[16])
        # Backward sends while it computes, so the rest of a step depends on the rate. Hence two tries.
        for _ in range(2):
            rest_ms = time_on_ranks({16: steps[16]}, seconds=0, rounds=3)[16] - 1e3 * megabits / mbit
            mbit = set_rate(1e3 * megabits / (3 * rest_ms))
        ms = time_on_ranks(steps, seconds=0)
        sending = 1e3 * megabits / mbit / ms[16]
        label = "tensor and sequence" if sequence else "tensor alone"
        yield [label, mbit, f"{sending:.0%}", round(ms[16]), round(ms[8]), f"{ms[16] / ms[8]:.2f}"]


def operation_rows() -> Iterable[list[object]]:
    def draw(rows: int, cols: int, **options: object) -> object:
        return fp4.quantize(paddle.randn([rows, cols]).astype("bfloat16"), **options)

    cases = [(fp4.all_gather_matmul, {"gather_output": False})]
    for operation, wire in product((fp4.matmul_reduce_scatter, fp4.matmul_all_reduce), (16, 8)):
        cases.append((operation, {"wire": wire}))
    for operation, options in cases:
        gathers = operation is fp4.all_gather_matmul
        depth, cols = (WIDTH, NARROW) if gathers else (NARROW, WIDTH)
        whole, w = draw(OPERATION_TOKENS, depth, clip=0.99), draw(depth, cols, granularity="channel")
        x = draw(OPERATION_TOKENS // 2, depth, clip=0.99) if gathers else whole
        calls = {"GEMM": partial(fp4.matmul, whole, w)}
        calls |= {name: partial(operation, x, w, backend=name, **options) for name in BACKENDS}
        set_rate(UNLIMITED)
        megabits = megabits_of(calls["collective"])
        gemm_ms = time_on_ranks({"GEMM": calls["GEMM"]}, seconds=0, rounds=3)["GEMM"]
        mbit = set_rate(1e3 * megabits / gemm_ms)
        ms = time_on_ranks(calls, seconds=0)
        hidden = (ms["collective"] - ms["pipelined"]) / (ms["collective"] - ms["GEMM"])
        label = f"`{operation.__name__}`" + (f", `wire={options['wire']}`" if "wire" in options else "")
        yield [label, mbit, *map(round, ms.values()), f"{hidden:.0%}"]


def losses(backend: str) -> list[float]:
    """Train a sequence-parallel MLP in FP4 to give back its input."""
    paddle.seed(0)
    group = paddle.distributed.get_group(0)
    model = fp4.MLP(
        512, 2048, bias2=False, mp_group=group, sequence_parallel=True, recipe="fp4", backend=backend
    )
    optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())
    random, curve = np.random.default_rng(group.rank), []
    for _ in range(TRAINING_STEPS):
        x = paddle.to_tensor(random.standard_normal([1024, 512], "float32"), stop_gradient=False)
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        curve.append(loss.item())
    return curve


def on_each_rank() -> None:
    let_ranks_leave_in_any_order()
    paddle.distributed.init_parallel_env()
    head = ["parallelism", "Mbit/s", "`wire=16` is sending", "`wire=16`, ms", "`wire=8`, ms", "speed"]
    title = f"A layer pair's step: {PAIR_TOKENS} tokens, {WIDTH} to {PAIR_HIDDEN} to {WIDTH}"
    print_table(title, head, pair_rows(paddle.distributed.get_group(0)))
    head = ["operation", "Mbit/s", "GEMM alone, ms", "`collective`", "`pipelined`", "hidden"]
    title = f"One operation whose sending takes as long as its GEMM: {OPERATION_TOKENS} x {WIDTH} x {NARROW}"
    print_table(title, head, operation_rows())
    set_rate(UNLIMITED)
    whole, chunked = map(losses, BACKENDS)
    np.testing.assert_allclose(chunked, whole, rtol=1e-3)
    if not chunked[-1] < 0.8 * chunked[0]:
        sys.exit(f"The loss did not fall: {chunked}")
    print(
        f"\nIn {TRAINING_STEPS} steps on `pipelined` an MLP's loss fell from {chunked[0]:.4f} "
        f"to {chunked[-1]:.4f}. On `collective` it fell to {whole[-1]:.4f}."
    )


def plot(log: str, path: str) -> None:
    """Draw the last column of the two tables in a rank's log."""
    lines = [line.replace("`", "") for line in log.splitlines() if line.startswith(f"{REPORT}|")]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    speeds = {row[0]: float(row[-1]) for row in rows if row[0].startswith("tensor")}
    hidden = {row[0]: float(row[-1].rstrip("%")) for row in rows if "matmul" in row[0]}
    figure = Figure(figsize=(9, 2.8), dpi=130, layout="constrained")
    figure.suptitle("Two CPU ranks on a slow link, fp4 in bf16 at width 4096", fontsize=10, x=0.01, ha="left")
    left, right = figure.subplots(1, 2)
    left.bar_label(left.barh(list(speeds), list(speeds.values()), 0.5, color=BLUE), fmt="%.2f", fontsize=8)
    left.axvline(1, color=GREY, linewidth=0.8)
    left.set_xlabel("a step's speed at wire=8, over wire=16")
    right.bar_label(right.barh(list(hidden), list(hidden.values()), color=LIGHT_BLUE), fmt="%d%%", fontsize=8)
    right.set(xlabel="sending that pipelined hides, %", xlim=(0, 100))
    for axes in (left, right):
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--plot", metavar="FILE", help="also draw the results, as in docs/figures/link.png")
    arguments = parser.parse_args()
    if os.geteuid() != 0 or not shutil.which("tc"):
        sys.exit("Making network namespaces needs root, and the ip and tc of iproute2.")
    with two_hosts() as hosts:
        log = run_on(hosts)
    print_report(log)
    if arguments.plot:
        plot(log, arguments.plot)


if __name__ == "__main__":
    if "PADDLE_TRAINER_ID" in os.environ:
        with reporting():
            on_each_rank()
    else:
        main()
