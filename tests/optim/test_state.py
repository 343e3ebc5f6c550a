from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_fp4 as fp4
from paddle_fp4.optim import AdamW
from tests.optim.common import give_gradients, moment, parameter, relative_error
from tests.tensors import array, normal, run_backward, tensor

VERSION_1 = Path(__file__).parents[1] / "vectors" / "optimizer_v1.npz"


def build(cls=AdamW, dtype="float32", **options):
    weights = [parameter(normal(65, 67), dtype, "matrix"), parameter(normal(9), dtype, "vector")]
    schedule = paddle.optimizer.lr.ExponentialDecay(0.01, 0.9)
    return weights, cls(schedule, parameters=weights, **options)


def train(weights, optimizer, steps):
    for step in steps:
        give_gradients(weights, step)
        # Stock AdamW numbers its moments' names by how many it has made.
        with paddle.utils.unique_name.guard():
            optimizer.step()
        optimizer._learning_rate.step()
    return [array(weight) for weight in weights]


def resumed(weights, entries, cls=AdamW, dtype="float32", **options):
    copies, optimizer = build(cls, dtype, **options)
    for copy, weight in zip(copies, weights, strict=True):
        copy.set_value(weight)
    optimizer.set_state_dict(entries)
    return copies, optimizer


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("form", ["own", "numpy", "stock", "unsaved"])
def test_a_resumed_run_equals_the_uninterrupted_one(tmp_path, dtype, form):
    weights, optimizer = build(dtype=dtype)
    train(weights, optimizer, range(5))
    entries = optimizer.state_dict()
    if form != "unsaved":
        paddle.save(AdamW.to_stock(entries) if form == "stock" else entries, str(tmp_path / "state"))
        entries = paddle.load(str(tmp_path / "state"), return_numpy=form == "numpy")
    second = resumed(weights, entries, dtype=dtype)
    np.testing.assert_equal(train(*second, range(5, 9)), train(weights, optimizer, range(5, 9)))


@pytest.mark.parametrize("name", [None, "mine"])
def test_it_resumes_from_stock_adamw(name):
    weights, stock = build(paddle.optimizer.AdamW, name=name)
    start = train(weights, stock, range(7))
    copies, optimizer = resumed(weights, stock.state_dict(), name=name)
    assert optimizer.state_dict()["matrix_fp4_header"].tolist()[1] == 7
    got, wanted = train(copies, optimizer, range(7, 10)), train(weights, stock, range(7, 10))
    assert relative_error(got[0] - start[0], wanted[0] - start[0]) < 0.06
    np.testing.assert_allclose(got[1], wanted[1], atol=1e-6)


def test_stock_adamw_resumes_from_it():
    weights, optimizer = build()
    train(weights, optimizer, range(7))
    second = resumed(weights, AdamW.to_stock(optimizer.state_dict()), paddle.optimizer.AdamW)
    for got, wanted in zip(train(*second, [7]), train(weights, optimizer, [7]), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_stock_adamw_finds_the_moments_of_bf16_weights_beside_its_master_weights():
    weights, optimizer = build(dtype="bfloat16")
    train(weights, optimizer, range(3))
    entries = AdamW.to_stock(optimizer.state_dict())
    copies, stock = resumed(weights, entries, paddle.optimizer.AdamW, "bfloat16", multi_precision=True)
    # Its step has no bf16 kernel on the CPU, but this is where it loads.
    with paddle.utils.unique_name.guard():
        stock._create_accumulators(paddle.base.framework.default_main_program().global_block(), copies)
    for copy, weight in zip(copies, weights, strict=True):
        loaded = stock._get_accumulator_master("moment1", copy).numpy()
        np.testing.assert_array_equal(loaded, moment(optimizer, weight, 1))
    assert not stock._accumulators_holder and loaded.any()


def test_a_stock_run_too_long_for_its_powers_to_count_goes_on_without_bias_correction():
    weights, stock = build(paddle.optimizer.AdamW)
    train(weights, stock, [0])
    entries = {key: value * 0 if "pow" in key else value for key, value in stock.state_dict().items()}
    step = resumed(weights, entries)[1].state_dict()["matrix_fp4_header"].tolist()[1]
    assert 0.999**step < 1e-36


@pytest.mark.parametrize("betas", [{"beta1": 0.5, "beta2": 0.95}, {"beta1": 0.0, "beta2": 0.0}])
@pytest.mark.parametrize("step", [0, 1000, 1659, 1660, 1661, 5_000_000])
def test_the_stock_form_counts_steps_beyond_its_powers(betas, step):
    weights, optimizer = build(**betas)
    train(weights, optimizer, [0])
    optimizer.state_dict()["matrix_fp4_header"][1] = step
    entries = AdamW.to_stock(optimizer.state_dict())
    assert abs(entries["matrix_beta2_pow_acc_0"].item() - betas["beta2"] ** (step + 1)) < 1e-7
    assert resumed(weights, entries, **betas)[1].state_dict()["matrix_fp4_header"].tolist()[1] == step


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("form", ["own", "sharded"])
def test_a_run_resumed_in_place_equals_the_uninterrupted_one(tmp_path, dtype, form):
    def start():
        with paddle.utils.unique_name.guard():
            model = fp4.Linear(64, 64, recipe="off")
        model.to(dtype=dtype)
        optimizer = AdamW(0.01, parameters=model.parameters())
        optimizer.use_fp8_gradients(model)
        return model, optimizer

    def run(steps):
        for step in steps:
            run_backward(model(tensor(normal(8, 64, seed=step), dtype)), normal(8, 64))
            optimizer.step(), optimizer.clear_grad()
        return [array(weight) for weight in model.parameters()]

    def state():
        if form == "own":
            entries = model.state_dict() | optimizer.state_dict()
            masters = entries.pop("master_weights", {})  # Paddle's loader takes no nested dict.
            return entries | masters
        return model.sharded_state_dict() | optimizer.sharded_state_dict(model.sharded_state_dict())

    model, optimizer = start()
    run(range(5))
    paddle.distributed.save_state_dict(state(), str(tmp_path))
    unbroken = run([5, 6])
    model, optimizer = start()
    run([99])  # It makes the tensors to load into.
    paddle.distributed.load_state_dict(state(), str(tmp_path))
    np.testing.assert_equal(run([5, 6]), unbroken)
    assert any(key.endswith("_fp4_header") for key in optimizer.state_dict())


def test_a_state_that_lacks_a_trained_parameter_is_reported(caplog):
    weights, optimizer = build()
    optimizer.set_state_dict(optimizer.state_dict())
    train(weights, optimizer, [0])
    entries = optimizer.state_dict()
    resumed(weights, entries)
    assert not caplog.text
    resumed(weights, {key: value for key, value in entries.items() if not key.startswith("vector")})
    assert "nothing for vector" in caplog.text


def test_version_1_still_loads():
    stored = dict(np.load(VERSION_1))
    wanted = {key.removeprefix("wanted_"): stored.pop(key) for key in list(stored) if "wanted_" in key}
    stored["master_weights"] = {"vector": stored.pop("master_vector")}
    weights, optimizer = build(dtype="bfloat16")
    optimizer.set_state_dict(stored | {"LR_Scheduler": {"last_epoch": 3, "last_lr": 0.01}})
    for weight in weights:
        for number in (1, 2):
            np.testing.assert_array_equal(moment(optimizer, weight, number), wanted[f"{weight.name}{number}"])
    assert optimizer.state_dict()["vector_fp4_header"].tolist() == [1, 3, 1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s | {"vector_fp4_header": paddle.to_tensor([2, 1, 0])}, "format version 2.*Upgrade"),
        (lambda s: s | {"vector_fp4_moment2": paddle.ones([8])}, r"moment2 of vector is float32 \[8\]"),
        (lambda s: {k: v for k, v in s.items() if k != "vector_fp4_moment1"}, "no moment1 for vector"),
        (lambda s: {k.replace("vector", "other"): v for k, v in s.items()}, "nothing for vector.*other"),
        (lambda s: s | {"vector_velocity_0": paddle.ones([9])}, "vector_velocity_0"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(damage, message):
    weights, optimizer = build()
    train(weights, optimizer, [0])
    early = optimizer.state_dict()
    train(weights, optimizer, [1])
    with pytest.raises(ValueError, match=message):
        optimizer.set_state_dict(damage(early))
    after = optimizer.state_dict()
    assert after["matrix_fp4_header"].tolist()[1] == after["LR_Scheduler"]["last_epoch"] == 2
