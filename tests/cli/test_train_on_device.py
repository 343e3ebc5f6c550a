"""`train`'s own models on the simulated NPU, where PaddleNLP takes other branches than on a CPU."""

import paddle
import pytest

from harness import device, launcher
from tests.cli.commands import losses

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def train(folder, keys, flags=None):
    from paddle_fp4.cli.tasks import Worker, training

    settings = SIZES | {
        "max_seq_length": 8,
        "global_batch_size": 64,
        "max_steps": 2,
        "output_dir": str(folder),
    }
    job = {
        "flags": flags or {"fp4_recipe": "off"},
        "settings": settings | keys,
        "text_checksum": "",
        "model_folder": None,
    }
    job["nproc"] = paddle.distributed.get_world_size()
    return training.run([job], Worker(paddle.distributed.get_rank(), folder))[0]["device"]


def test_a_pipeline_needs_no_flash_attention(tmp_path):
    whole, staged = tmp_path / "whole", tmp_path / "staged"
    whole.mkdir(), staged.mkdir()
    launcher.call(train, whole, {"device": "cpu"}, nproc=1, preload=launcher.PADDLENLP)
    keys = {"pipeline_parallel_degree": 2}
    assert device.call(train, staged, keys, nproc=2, preload=launcher.PADDLENLP) == ["npu", "npu"]
    assert losses(staged) == pytest.approx(losses(whole), abs=1e-5)


def test_a_teacher_under_sharding_stage_2(tmp_path):
    whole, sharded = tmp_path / "whole", tmp_path / "sharded"
    whole.mkdir(), sharded.mkdir()
    flags = {"fp4_recipe": "mxfp4", "fp4_distill": True}
    launcher.call(train, whole, {"device": "cpu"}, flags, nproc=1, preload=launcher.PADDLENLP)
    device.call(train, sharded, {"sharding": "stage2"}, flags, nproc=2, preload=launcher.PADDLENLP)
    assert losses(sharded) == pytest.approx(losses(whole), rel=0.02) and 0 < losses(whole)[1] < 0.1
