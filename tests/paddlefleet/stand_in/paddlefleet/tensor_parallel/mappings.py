"""Collectives, each with another as its gradient. Tokens lie along axis 0, and features along the last."""

import paddle
import paddle.distributed as dist


def keep(x, group):
    return x.clone()


def total(x, group):
    x = x.clone()
    dist.all_reduce(x, group=group)
    return x


def join(axis):
    def joined(x, group):
        parts = []
        dist.all_gather(parts, x.contiguous(), group=group)
        return paddle.concat(parts, axis)

    return joined


def own(axis):
    return lambda x, group: x.split(group.nranks, axis)[group.rank].contiguous().clone()


def own_total(x, group):
    return own(0)(total(x, group), group)


class _Pair(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, group, there, back):
        ctx.way_back = lambda grad: back(grad, group)
        return there(x, group)

    @staticmethod
    def backward(ctx, grad):
        return ctx.way_back(grad)


def move(x, group, there, back):
    return x if group is None or group.nranks == 1 else _Pair.apply(x, group, there, back)
