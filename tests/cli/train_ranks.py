"""Runs `train`'s jobs on each rank, with the chunked schedules forced on at these small sizes."""

import json
import os
import sys
from pathlib import Path

from paddle_fp4.cli.tasks import Worker, training
from paddle_fp4.comm import pipelined
from paddle_fp4.config.errors import ConfigError
from tests.distributed.ranks.common import split_small_problems

split_small_problems()
chunk_counts, split = [], pipelined.split


def counted_split(*arguments):
    chunks = split(*arguments)
    chunk_counts.append(len(chunks))
    return chunks


pipelined.split = counted_split
root, rank = Path(sys.argv[1]), int(os.environ.get("PADDLE_TRAINER_ID", "0"))
summaries = {}
for name, job in json.loads((root / "jobs.json").read_text()).items():
    scratch = root / "scratch" / name
    scratch.mkdir(parents=True, exist_ok=True)
    chunk_counts.clear()
    try:
        (summary,) = training.run([job], Worker(rank, scratch))
        summaries[name] = summary | {"chunks": min(chunk_counts, default=1)}
    except ConfigError as error:
        summaries[name] = {"error": str(error)}
if rank == 0:
    (root / "summaries.json").write_text(json.dumps(summaries))
