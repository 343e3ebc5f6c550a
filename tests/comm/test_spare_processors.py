import pytest

from paddle_fp4.comm.collective import nccl_blocks


@pytest.mark.parametrize(("given", "blocks"), [("", 32), (" 8 ", 8)])
def test_a_gemm_spares_what_nccl_may_take(monkeypatch, given, blocks):
    monkeypatch.setenv("NCCL_MAX_CTAS", given)
    assert nccl_blocks() == blocks


@pytest.mark.parametrize("given", ["0", "-4", "many"])
def test_a_bad_limit_is_refused_by_name(monkeypatch, given):
    monkeypatch.setenv("NCCL_MAX_CTAS", given)
    with pytest.raises(ValueError, match=f"NCCL_MAX_CTAS={given} is not a positive whole number"):
        nccl_blocks()
