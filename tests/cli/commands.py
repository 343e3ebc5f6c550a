"""Runs `paddle-fp4` as a user would. PaddleNLP patches Paddle, so it is never imported into pytest itself."""

import json
import subprocess
import sys
from pathlib import Path

from paddle_fp4.cli import inputs, train
from paddle_fp4.nlp import config
from tests.launcher import rank_environment

COMMAND = [sys.executable, "-m", "paddle_fp4"]
# Shards stay 128 wide on 2 ranks, so that clamping has work to do.
SMALL = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "max_seq_length": 16,
    "global_batch_size": 4,
    "max_steps": 4,
    "device": "cpu",
}


def as_arguments(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", str(value))]


def paddle_fp4(*arguments, cwd=None, env=None, status=0, timeout=400):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=rank_environment(env),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def losses(folder):
    return [json.loads(line)["loss"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def train_all(root, runs, nproc=1, **shared):
    """Do many runs in one launch. Each summary gains `losses`: every step's, then the held-out one."""
    # Short, so that the held-out text is one batch.
    (root / "text.txt").write_text(inputs.read_passages(None)[0].text[:1200])
    shared["data"] = str(root / "text.txt")
    jobs = []
    for name, keys in runs.items():
        flags, settings = config.split_config(SMALL | shared | keys)
        jobs.append({"flags": flags, "settings": settings | {"output_dir": str(root / name)}})
    summaries = dict(zip(runs, train.run_jobs(jobs, nproc, root), strict=True))
    return {name: s | {"losses": [*losses(root / name), s["held_out_loss"]]} for name, s in summaries.items()}
