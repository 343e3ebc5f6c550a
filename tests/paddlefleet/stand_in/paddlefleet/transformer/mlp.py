import paddle

from ..tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear


class MLP(paddle.nn.Layer):
    def __init__(self, config, is_expert=False, tp_group=None):
        super().__init__()
        self.config, self.hidden_act = config, config.hidden_act
        hidden, inner = config.hidden_size, config.intermediate_size
        shared = {"config": config, "init_method": config.init_method, "bias": config.use_bias}
        shared |= {"skip_bias_add": True, "is_expert": is_expert, "tp_group": tp_group}
        self.up_gate_proj = ColumnParallelLinear(hidden, inner * (1 + config.gated_linear_unit), **shared)
        self.down_proj = RowParallelLinear(inner, hidden, input_is_parallel=True, **shared)

    def forward(self, hidden_states, per_token_scale=None):
        x, bias = self.up_gate_proj(hidden_states)
        x = x if bias is None else x + bias
        if self.config.gated_linear_unit:
            gate, up = x.split(2, axis=-1)
            if (limit := self.config.activation_func_clamp_value) is not None:
                gate, up = gate.clip(max=limit), up.clip(-limit, limit)
            x = self.hidden_act(gate) * (up + self.config.glu_linear_offset)
        else:
            x = self.hidden_act(x)
        return self.down_proj(x if per_token_scale is None else x * per_token_scale.unsqueeze(-1))
