"""A rank's side of `launcher.call`."""

import os
import pickle
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    source, name, args = pickle.loads((folder / "call").read_bytes())
    result = runpy.run_path(source)[name](*args)
    (folder / os.environ.get("PADDLE_TRAINER_ID", "0")).write_bytes(pickle.dumps(result))
