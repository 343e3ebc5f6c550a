from types import SimpleNamespace
from unittest import mock

import pytest

from paddle_fp4.comm.async_group import FAST_LINK_RATE, SLOW_LINK_RATE, AsyncGroup
from paddle_fp4.comm.collective import nccl_blocks, processors_to_spare


@pytest.mark.parametrize(("given", "blocks"), [("", 32), (" 8 ", 8)])
def test_a_gemm_spares_what_nccl_may_take(monkeypatch, given, blocks):
    monkeypatch.setenv("NCCL_MAX_CTAS", given)
    assert nccl_blocks() == blocks


@pytest.mark.parametrize("given", ["0", "-4", "many"])
def test_a_bad_limit_is_refused_by_name(monkeypatch, given):
    monkeypatch.setenv("NCCL_MAX_CTAS", given)
    with pytest.raises(ValueError, match=f"NCCL_MAX_CTAS={given} is not a positive whole number"):
        nccl_blocks()


@pytest.mark.parametrize(
    ("ranks", "link_rate", "spare"),
    [(2, FAST_LINK_RATE, 0), (8, FAST_LINK_RATE, 32), (2, SLOW_LINK_RATE, 32)],
)
def test_they_are_spared_only_for_a_collective_of_over_a_third_of_the_gemm(ranks, link_rate, spare):
    """The reduce-scatter of Llama-3-8B's MLP, in bf16."""
    bytes_per_token = 2 * 4096 * (ranks - 1) / ranks
    assert processors_to_spare(bytes_per_token, link_rate, 4096 * 28672 // ranks) == spare


@pytest.mark.parametrize(
    ("endpoints", "card", "rate"),
    [
        ("127.0.0.1:1,127.0.0.1:2", "NVIDIA H100 80GB HBM3", FAST_LINK_RATE),
        ("127.0.0.1:1,127.0.0.1:2", "NVIDIA H100 PCIe", SLOW_LINK_RATE),
        ("127.0.0.1:1,127.0.0.2:1", "NVIDIA H100 80GB HBM3", SLOW_LINK_RATE),
        ("", "NVIDIA H100 80GB HBM3", SLOW_LINK_RATE),
    ],
)
def test_only_one_hosts_gpus_are_taken_to_have_nvlink(monkeypatch, endpoints, card, rate):
    monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", endpoints)
    group = AsyncGroup(SimpleNamespace(nranks=2, rank=0, ranks=[0, 1], process_group=None))
    with (
        mock.patch("paddle.get_device", return_value="gpu:0"),
        mock.patch("paddle.device.cuda.get_device_name", return_value=card),
    ):
        assert group.link_rate == rate
