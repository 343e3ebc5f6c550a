import paddle


class GroupedMLPExpert(paddle.nn.Layer):
    def __init__(self, num_local_experts, config):
        super().__init__()
        self.config, self.expert_parallel = config, config.expert_model_parallel_size > 1
        hidden, inner, gated = config.hidden_size, config.intermediate_size, config.gated_linear_unit
        self.activation_func = self._gate if gated else config.hidden_act
        self.weight1 = self.create_parameter([num_local_experts, hidden, inner * (1 + gated)])
        self.weight2 = self.create_parameter([num_local_experts, inner, hidden])
        for weight in self.parameters():
            config.init_method(weight)

    def _gate(self, both):
        gate, up = both.split(2, axis=-1)
        return self.config.hidden_act(gate) * up

    def forward(self, permuted_local_hidden_states, tokens_per_expert):
        parts = permuted_local_hidden_states.split(tokens_per_expert.astype("int64").tolist())
        outputs = [self.activation_func(x @ self.weight1[e]) @ self.weight2[e] for e, x in enumerate(parts)]
        return paddle.concat(outputs), None
