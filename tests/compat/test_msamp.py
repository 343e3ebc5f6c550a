import json
from pathlib import Path

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from paddle_fp4.compat.msamp import FP4_QUANTIZER
from tests import reference
from tests.tensors import array, normal, rounded, tensor

pytestmark = pytest.mark.usefixtures("kernels")
VECTORS = np.load(Path(__file__).parents[1] / "vectors" / "msamp.npz")
simulate = FP4_QUANTIZER.quantize_simulate_fp4_in_bf16


@pytest.mark.parametrize("case", json.loads(str(VECTORS["cases"])), ids=lambda case: case["output"])
def test_it_gives_ms_amps_values(case):
    found = simulate(tensor(VECTORS[case["input"]], "bfloat16"), **case["kwargs"])
    assert found.dtype == paddle.bfloat16
    # MS-AMP rounds the residual to bf16 before adding it, which moves the sum by up to two ulps.
    ulps = 2 if case["kwargs"].get("residual_compensation") else 0
    assert_allclose(array(found), VECTORS[case["output"]], rtol=ulps * 2**-7)


def test_it_gives_ms_amps_dge():
    assert_array_equal(
        array(FP4_QUANTIZER.apply_DGE_item(tensor(VECTORS["dge_in"], "bfloat16"))), VECTORS["dge_out"]
    )


@pytest.mark.parametrize("granularity", ["tensor", "token", "channel"])
def test_the_scaled_input(granularity):
    x = rounded(normal(6, 20) * 1e-12, "bfloat16")
    flags = {"token_wise": granularity == "token", "channel_wise": granularity == "channel"}
    _, scaled = simulate(
        tensor(x.reshape(2, 3, 20), "bfloat16"), "e2m1", return_scaled_input_for_bwd=True, **flags
    )
    scales = reference.quantize(x, "e2m1", granularity, "pow2").scales
    assert_array_equal(
        array(scaled).reshape(6, 20), x / (scales[:, None] if granularity == "token" else scales)
    )


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="channel_wise and token_wise"):
        simulate(tensor([1]), channel_wise=True, token_wise=True)
    with pytest.raises(ValueError, match="clip_threshold=2"):
        simulate(tensor([1]), outlier_clip=True, clip_threshold=2)
