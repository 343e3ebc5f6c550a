"""Runs `paddle-fp4` as a user would. PaddleNLP patches Paddle, so it is never imported into pytest itself."""

import json
import subprocess
import sys
from pathlib import Path

from harness import forked_python
from harness.launcher import PADDLE, PADDLENLP, launch, rank_environment
from paddle_fp4.cli import inputs
from paddle_fp4.config.keys import split_config

COMMAND = [sys.executable, "-m", "paddle_fp4"]
# What each subcommand's workers import.
WORKER_IMPORTS = dict.fromkeys(["train", "compare", "inspect", "export"], PADDLENLP)
WORKER_IMPORTS |= dict.fromkeys(["doctor", "bench"], PADDLE)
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
METRICS_LINE = '{"step": 1, "loss": 5.5, "learning_rate": 0.001, "tokens_per_second": 9.0}\n'


def as_arguments(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", str(value))]


def forking_command(name):
    """Like COMMAND, but the subcommand `name` forks its workers, each of which would import for seconds."""
    if name not in WORKER_IMPORTS:
        return COMMAND
    python = forked_python.executable(WORKER_IMPORTS[name], rank_environment())
    program = f"import sys; from paddle_fp4.cli import main; sys.executable = {python!r}; sys.exit(main())"
    return [sys.executable, "-c", program]


def paddle_fp4(*arguments, cwd=None, env=None, status=0, timeout=400):
    """With `env` the workers are new processes, since libraries read variables as they are imported."""
    command = COMMAND if env else forking_command(arguments[0])
    done = subprocess.run(
        [*command, *map(str, arguments)],
        cwd=cwd,
        env=rank_environment(env),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [row["loss"] for row in metrics(folder)]


def train_all(root, runs, nproc=1, **shared):
    """Do many runs in one launch. Each summary gains `losses`: every step's, then the held-out one.

    A run whose name starts with "refused" gives its `error`, and one with "sft" has long prompts.
    """
    # Short, so that the held-out text is one batch.
    text = next(inputs.read_passages(None)).text
    (root / "text.txt").write_text(text[:1200])
    records = ({"src": text[100 * n : 100 * n + 90], "tgt": text[-1 - n :]} for n in range(12))
    (root / "sft.jsonl").write_text("\n".join(map(json.dumps, records)))
    jobs = {}
    for name, keys in runs.items():
        data = root / ("sft.jsonl" if "sft" in name else "text.txt")
        flags, settings = split_config(SMALL | shared | {"data": str(data)} | keys)
        jobs[name] = {"flags": flags, "settings": settings | {"output_dir": str(root / name)}, "nproc": nproc}
        jobs[name] |= {"text_checksum": "", "model_folder": keys.get("model_name_or_path")}
    (root / "jobs.json").write_text(json.dumps(jobs))
    script = Path(__file__).with_name("train_ranks.py")
    log = launch(script, root, nproc=nproc, timeout=1800, preload=PADDLENLP).rank_logs[0]
    assert "using standard collectives" not in log
    summaries = json.loads((root / "summaries.json").read_text())
    for name, summary in summaries.items():
        assert ("error" in summary) == name.startswith("refused"), (name, summary)
        if "error" not in summary:
            summary["losses"] = [*losses(root / name), summary["held_out_loss"]]
    return summaries
