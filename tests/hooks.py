"""A stand-in for sharding stage 3, which Paddle refuses on a CPU."""

import paddle


class _GatherInBackward(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, y, gather):
        ctx.gather = gather
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.gather()
        return grad


def shard_like_stage_3(model):
    """A linear's parameters are NaN, but between its forward hooks and once backward reaches its output."""
    for layer in model.sublayers():
        if getattr(layer, "weight", None) is None or len(layer.weight.shape) != 2 or layer.sublayers():
            continue
        whole = [(parameter, parameter.numpy()) for parameter in layer.parameters()]

        def gather(*_, whole=whole):
            for parameter, values in whole:
                parameter.set_value(values)

        def release(whole=whole):
            for parameter, values in whole:
                parameter.set_value(values * float("nan"))

        def after(layer, inputs, y, gather=gather, release=release):
            release()
            return _GatherInBackward.apply(y, gather)

        layer.register_forward_pre_hook(gather)
        layer.register_forward_post_hook(after)
        release()
