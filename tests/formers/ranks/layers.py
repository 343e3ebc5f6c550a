"""On 2 ranks: PaddleFormers' LoRA linears for PaddleFleet, and those of its `refined_recompute`."""

import numpy as np
import paddle
from paddle.distributed import fleet
from paddleformers.peft.lora import lora_layers
from paddleformers.transformers import linear_utils, refined_recompute

import paddle_fp4 as fp4

fp4.enable_cpu_fleet()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"mp_degree": 2, "dp_degree": 1, "pp_degree": 1}
fleet.init(is_collective=True, strategy=strategy)
fleet.meta_parallel.model_parallel_random_seed(1)
COLUMN, ROW = {"has_bias": True, "gather_output": False}, {"has_bias": True, "input_is_parallel": True}


def filled(layer):
    paddle.seed(2)
    for parameter in layer.parameters():
        parameter.set_value(paddle.randn(parameter.shape) / 8)
    return layer


def results(model, run, width):
    paddle.seed(3)
    x = paddle.randn([8, 2, width])
    x.stop_gradient = False
    trained = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
    y = run(x)
    y.square().sum().backward()
    state = [value for key, value in model.state_dict().items() if "fp4_state" in key]
    gradients = [parameter.grad for parameter in trained]
    return [tensor.numpy() for tensor in (y, x.grad, *gradients, *state)]


def assert_same(ours, theirs, what):
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4, err_msg=what)


def check_lora_for_fleet(kind, options, skip_bias_add):
    def run(recipe):
        cls = getattr(lora_layers, f"Fleet{kind}LoRALinear")
        layer = filled(cls(64, 64, skip_bias_add, r=4, **options))
        assert recipe is None or len(fp4.convert(paddle.nn.Sequential(layer), recipe).converted) == 1

        def add_bias(x):
            y, bias = layer(x)
            return y if bias is None else y + bias

        return results(layer, add_bias, layer.weight.shape[0])

    assert_same(run("off"), run(None), kind)
    assert 1e-3 < np.abs(run("nvfp4")[0] - run(None)[0]).mean() < 0.2


def check_refined_recompute(kind, recipe):
    @paddle.utils.unique_name.guard()  # A replicated layer's rounding seed follows from its name.
    def run(library, prefix, recompute):
        column, row = (getattr(library, f"{prefix}{side}{kind}Linear") for side in ("Column", "Row"))
        middle = paddle.nn.Linear(32, 32)  # is recomputed, between two that are not
        model = filled(
            paddle.nn.Sequential(column(64, 64, **COLUMN), paddle.nn.Tanh(), middle, row(64, 64, **ROW))
        )
        assert len(fp4.convert(model, recipe).converted) == 3
        return results(model, lambda x: recompute(model, x), 64)

    def recompute(model, x):
        y = refined_recompute.recompute(model, x, use_reentrant=False)
        assert [queue.qsize() for queue in refined_recompute.get_global_rr_queue_dict().values()] == [2]
        return y

    plain = run(linear_utils, "", lambda model, x: model(x))
    assert_same(run(refined_recompute, "RR", recompute), plain, f"{kind} {recipe}")
    assert not refined_recompute.get_global_rr_queue_dict()


for skips in (False, True):
    check_lora_for_fleet("", {}, skips)
    for parallel in ("Parallel", "SequenceParallel"):
        check_lora_for_fleet(f"Column{parallel}", COLUMN, skips)
        check_lora_for_fleet(f"Row{parallel}", ROW, skips)
for parallel in ("Parallel", "SequenceParallel"):
    for name in ("off", "fp8", "nvfp4"):
        check_refined_recompute(parallel, name)
