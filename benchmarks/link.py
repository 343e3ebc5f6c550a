"""`pipelined` between two network namespaces on a slow link, as Markdown. It needs root and iproute2.

python -m benchmarks.link [--mbit N]
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import paddle

import paddle_fp4 as fp4
from benchmarks.comm import OPERATIONS, operands, print_report, reporting, time_on_ranks
from benchmarks.tables import print_table
from harness.launcher import rank_environment
from paddle_fp4.paddle_api.cpu_fleet import let_ranks_leave_in_any_order

# Reserved for documentation. They exist only inside the two namespaces, which have no other link.
ADDRESSES = ("192.0.2.1", "192.0.2.2")
INTERFACE = "fp4link"
BACKENDS = ("collective", "pipelined")
TRAINING_STEPS = 12


@contextlib.contextmanager
def two_hosts(mbit: int) -> Iterator[list[str]]:
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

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
            run(f"tc -n {name} qdisc add dev {INTERFACE} root tbf rate {mbit}mbit burst 128kb latency 200ms")
        yield names


def run_on(hosts: list[str]) -> str:
    """Start one launcher in each namespace, as on two machines, and return rank 0's log."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        launchers = []
        for host, address in zip(hosts, ADDRESSES, strict=True):
            command = ["ip", "netns", "exec", host, sys.executable, "-m", "paddle.distributed.launch"]
            command += ["--nproc_per_node=1", f"--ips={','.join(ADDRESSES)}", f"--host={address}"]
            command += [f"--log_dir={folder}/{host}", str(Path(__file__).resolve())]
            env = rank_environment({"GLOO_SOCKET_IFNAME": INTERFACE})
            sink = stack.enter_context(Path(folder, f"{host}.log").open("wb"))
            launchers.append(
                stack.enter_context(subprocess.Popen(command, env=env, stdout=sink, stderr=sink))
            )
            stack.callback(launchers[-1].terminate)
        if any(launcher.wait(600) for launcher in launchers):
            sys.exit("\n".join(Path(folder, f"{host}.log").read_text()[-3000:] for host in hosts))
        return Path(folder, hosts[0], "workerlog.0").read_text()


def operation_rows() -> Iterable[list[object]]:
    for operation in OPERATIONS:
        gathers = operation is fp4.all_gather_matmul
        shape = (8192, 1024, 1024) if gathers else (8192, 2048, 256)
        for packed in (False, True):
            x, w = operands(gathers, *shape, packed)
            calls = {"GEMM": partial(fp4.matmul, operands(False, *shape, packed)[0], w)}
            options = {"gather_output": False} if gathers else {}
            calls |= {name: partial(operation, x, w, backend=name, **options) for name in BACKENDS}
            ms = time_on_ranks(calls, seconds=4)
            hidden = (ms["collective"] - ms["pipelined"]) / (ms["collective"] - ms["GEMM"])
            labels = operation.__name__, ", ".join(map(str, shape)), "FP4" if packed else "fp32"
            yield [*labels, *ms.values(), f"{hidden:.0%}"]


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
    head = ["operation", "tokens, in, out", "operands", "GEMM alone", *BACKENDS, "communication hidden"]
    print_table("One operation, ms", head, operation_rows())
    whole, chunked = map(losses, BACKENDS)
    np.testing.assert_allclose(chunked, whole, rtol=1e-3)
    if not chunked[-1] < 0.8 * chunked[0]:
        sys.exit(f"The loss did not fall: {chunked}")
    print(
        f"\nIn {TRAINING_STEPS} steps on `pipelined` an MLP's loss fell from {chunked[0]:.4f} "
        f"to {chunked[-1]:.4f}. On `collective` it fell to {whole[-1]:.4f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, default=400, help="the link's rate each way (default: 400)")
    mbit = parser.parse_args().mbit
    if os.geteuid() != 0 or not shutil.which("tc"):
        sys.exit("Making network namespaces needs root, and the ip and tc of iproute2.")
    with two_hosts(mbit) as hosts:
        log = run_on(hosts)
    print(f"Two namespaces, {mbit} Mbit/s each way")
    print_report(log)


if __name__ == "__main__":
    if "PADDLE_TRAINER_ID" in os.environ:
        with reporting():
            on_each_rank()
    else:
        main()
