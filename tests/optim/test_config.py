"""What the config keys refuse. A stand-in Trainer serves, as no step is taken."""

from types import SimpleNamespace

import paddle
import pytest

import paddle_fp4 as fp4
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations.trainer.optimizer import set_up_optimizer
from paddle_fp4.optim import AdamW

BOTH = {"fp4_optimizer": True, "fp4_weight_gradient": "fp8"}


def installed(keys, model=None, cls=paddle.optimizer.AdamW, **arguments):
    model = model or fp4.Linear(64, 64)
    groups = [{"params": [model.weight], "weight_decay": 0.3, "learning_rate": 0.5}, {"params": [model.bias]}]
    trainer = SimpleNamespace(
        model=model,
        args=SimpleNamespace(**{"sharding": []} | arguments),
        optimizer=cls(0.25, parameters=groups),
        do_grad_scaling=False,
        add_callback=lambda callback: None,
    )
    set_up_optimizer(trainer, Settings.parse(keys))
    return trainer


def test_a_users_own_adamw_is_replaced_under_its_settings_and_only_when_asked():
    assert type(installed({}).optimizer) is paddle.optimizer.AdamW
    trainer = installed({"fp4_optimizer": True}, paddle.nn.Linear(64, 64))
    weight = trainer.model.weight
    before, weight.grad = weight.numpy().copy(), paddle.zeros_like(weight)
    trainer.optimizer.step()
    assert type(trainer.optimizer) is AdamW
    assert weight.numpy() == pytest.approx(before * (1 - 0.25 * 0.5 * 0.3))


@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        ({"fp4_weight_gradient": "fp8"}, {}, 'needs "fp4_optimizer": true'),
        (BOTH, {"cls": paddle.optimizer.Adam}, "optimizer is Adam"),
        (BOTH, {"sharding": [SimpleNamespace(value="stage3")]}, "fp4_optimizer .* sharding=stage3"),
        (BOTH, {"sharding_parallel_config": "enable_stage1_overlap"}, "overlap in .* without split_param"),
        (BOTH, {"load_checkpoint_format": "sharding_io"}, "load_checkpoint_format=sharding_io"),
        (BOTH, {"pp_sync_moment": True}, "fp4_optimizer .* pp_sync_moment"),
        (BOTH, {"tp_delay_scale_loss": True}, "fp4_weight_gradient=fp8 .* tp_delay_scale_loss"),
        (BOTH, {"offload_optim": True}, "fp4_optimizer .* offload_optim"),
        (BOTH, {"sharding_parallel_degree": 2}, "fp4_weight_gradient=fp8 .* sharding_parallel_degree=2"),
        (BOTH, {"pipeline_model_parallel_size": 2}, "pipeline_model_parallel_size=2"),
        (BOTH, {"tensor_parallel_config": "sync_param,enable_delay_scale_loss"}, "with enable_delay_scale"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_by_name(keys, arguments, message):
    with pytest.raises(ConfigError, match=message):
        installed(keys, **arguments)


def test_fp8_gradients_are_refused_where_nothing_is_converted():
    with pytest.raises(ConfigError, match=r"fp4_weight_gradient=fp8: .*converted linears"):
        installed(BOTH, paddle.nn.Linear(64, 64))
