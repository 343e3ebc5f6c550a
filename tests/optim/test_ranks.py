import json
from pathlib import Path

import pytest

from harness.launcher import launch

RANKS = Path(__file__).parent / "ranks"
TENSOR = {"tensor_parallel_degree": 2, "sequence_parallel": True}
STAGE_1 = {"sharding": "stage1", "sharding_parallel_degree": 2}
LAYOUTS = {
    "tensor and sequence": (2, TENSOR),
    "data": (2, {}),
    "data, recompute and main_grad": (2, {"recompute": True, "amp_master_grad": True}),
    "tensor, sequence and data": (4, TENSOR),
    "sharding": (2, STAGE_1),
    "unified checkpoint": (2, {"tensor_parallel_degree": 2, "unified_checkpoint": True}),
}


def assert_passes(script, *args, **options):
    result = launch(RANKS / script, *args, **options)
    assert all("all checks passed" in log for log in result.rank_logs), result.describe()


@pytest.mark.parametrize(("ranks", "strides"), [(2, "1"), pytest.param(3, "0", marks=pytest.mark.slow)])
def test_data_parallel(ranks, strides):
    assert_passes("data_parallel.py", nproc=ranks, env={"FLAGS_use_stride_kernel": strides})


FIRST, *OTHERS = LAYOUTS


@pytest.mark.parametrize("layout", [FIRST, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_the_trainer_follows_stock_adamw_and_resumes(tmp_path, layout):
    ranks, arguments = LAYOUTS[layout]
    assert_passes("under_trainer.py", tmp_path, json.dumps(arguments), nproc=ranks)
