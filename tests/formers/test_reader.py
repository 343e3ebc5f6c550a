"""The models that `inspect` builds under PaddleFormers, against transformers."""

import numpy as np
import pytest

from harness.launcher import call
from paddle_fp4.exporting import write
from tests import reading
from tests.exporting.folders import read_tensors
from tests.formers import runs
from tests.formers.qwen3 import run_without_paddlefleet
from tests.serving import in_serving

MIXTURES = ("qwen3_moe",)


def _inspect(cases, scratch):
    """`inspect` takes no mixture, so those are run as calibration builds them."""
    from paddle_fp4.cli.installed import locate_model
    from paddle_fp4.cli.tasks import inspection
    from paddle_fp4.cli.tasks.corpus import Window
    from paddle_fp4.cli.tasks.inference import InferenceModel

    run_without_paddlefleet()
    results = reading.inspect_each(cases, scratch)
    for name in MIXTURES:
        model = InferenceModel(locate_model(str(cases[name][0]), None)).build(64)
        loss = inspection.predict(model, Window(np.array(reading.TOKENS), np.array(reading.TOKENS))).loss
        results[name] = {"recipes": {"off": {"loss": loss}}}
    return results


@pytest.fixture(scope="module")
def losses(tmp_path_factory):
    """Ours, and those of transformers."""
    root = tmp_path_factory.mktemp("reader")
    folders = {name: reading.make_with(root / name, *case[:2]) for name, case in reading.SETTINGS.items()}
    folders |= reading.make_layouts(root)
    for family in MIXTURES:
        folders[family] = reading.make_with(root / family, family, {"head_dim": 16})
    # PaddleFormers holds an ERNIE's q, k and v as one layer.
    source, folders["export"] = folders["ernie's defaults"], root / "export"
    amaxes = {name.removesuffix(".weight"): 0.3 for name in read_tensors(source) if "_proj" in name}
    arguments = {"base": None, "tokenizer": None, "vllm": False, "overwrite": False, "activations": True}
    write(
        source, root / "export", "nvfp4_qat", **arguments, format="compressed-tensors", calibrate=amaxes.items
    )
    cases = {name: [folder] for name, folder in folders.items()}
    (ours,) = call(_inspect, cases, root, nproc=1, env=runs.OFFLINE, preload=runs.PRELOAD)
    cases = {name: (folder, reading.TOKENS) for name, folder in folders.items()}
    return ours, in_serving(reading.losses_in_transformers, cases)


@pytest.mark.parametrize(
    "name", [*reading.SETTINGS, *MIXTURES, "shards", "no label", "tied", "head alone", "export"]
)
def test_the_loss_is_that_of_transformers(losses, name):
    ours, theirs = losses
    assert reading.loss_of(ours[name]) == pytest.approx(theirs[name], abs=1e-3 if name == "export" else 1e-5)
