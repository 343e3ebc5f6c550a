"""The work of each command, done in worker processes: `run(payload, worker)` returns JSON values."""
