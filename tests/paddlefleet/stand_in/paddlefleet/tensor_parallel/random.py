"""Frees a function's output after its use. A hook on a later tensor's gradient runs the function again."""

import paddle


class RecomputeWithoutOutputFunction(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, function, owner, x):
        owner.ctx = ctx
        with paddle.no_grad():
            return function(x)

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.second_run
        paddle.autograd.backward([y], [grad])
        return x.grad


class RecomputeWithoutOutput:
    def recompute(self, run_function, x):
        self.call = run_function, x.detach().requires_grad_()
        self.output = RecomputeWithoutOutputFunction.apply(run_function, self, x)
        return self.output

    def _recompute(self, grad):
        function, x = self.call
        with paddle.enable_grad():
            y = function(x)
        y._share_buffer_to(self.output)
        self.ctx.second_run = x, y
        self.ctx = None

    def discard_output_and_register_recompute(self, hook_tensor):
        self.output._clear_data()
        hook_tensor.register_hook(self._recompute)
