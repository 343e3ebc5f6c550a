import paddle


class GroupedMLPExpert(paddle.nn.Layer):
    """Only its parameters."""

    def __init__(self, num_local_experts, config):
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        self.weight1 = self.create_parameter([num_local_experts, hidden, 2 * inner])
        self.weight2 = self.create_parameter([num_local_experts, inner, hidden])
