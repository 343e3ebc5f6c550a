"""What the parallel layers save for backward, and what they gather again instead."""

import gc
import itertools
import logging
import os
import sys

import numpy as np
import paddle
from paddle.distributed.fleet.utils import recompute

from paddle_fp4.core.meter import meter
from tests.distributed.ranks.common import (
    array,
    tensor,
)
from tests.distributed.ranks.layer_parts import (
    KINDS,
    RECIPES,
    Problem,
    assert_close,
    compare_with_plain_layers,
    parallel_layer,
    regathering,
    run_on_backends,
)


def saved_activations(layer, x):
    """Return the output, and the bytes of saved matrices beyond those that are saved for no tokens."""

    def run(x):
        sizes = []

        def measure(t):
            sizes.append(t.size * t.element_size() * (t.ndim == 2))
            return t

        with paddle.autograd.saved_tensors_hooks(measure, lambda t: t):
            return layer(x), sum(sizes)

    (_, fixed), (y, total) = run(x[:0]), run(x)
    return y, total - fixed


def check_every_stop_gradient_pattern(world):
    for kind, name in itertools.product(KINDS, RECIPES):
        problem = Problem.draw(world, kind, (2,), depth=32, cols=16)
        paddle.seed(0)
        expected = problem.run(problem.layer(RECIPES[name]))
        patterns = itertools.product((False, True), repeat=3)
        for wanted, mode in itertools.product(patterns, ("keep", "recompute", "regather")):
            if mode == "regather" and kind != "column_sequence":
                continue
            paddle.seed(0)
            with regathering(mode == "regather"):
                layer = problem.layer(RECIPES[name])
            leaves = {"dx": tensor(problem.own_x, world.dtype), "dw": layer.weight, "db": layer.bias}
            for leaf, is_wanted in zip(leaves.values(), wanted, strict=True):
                leaf.stop_gradient = not is_wanted
            again = mode == "recompute" and any(wanted)
            if again:
                y = recompute(layer, leaves["dx"], use_reentrant=wanted[0])
            else:
                y, kept = saved_activations(layer, leaves["dx"])
            what = f"{kind}, {name}, {mode}, gradients for x, weight and bias: {wanted}"
            assert y.stop_gradient != any(wanted), what
            if any(wanted):
                y.backward(tensor(problem.own_grad, world.dtype))
            assert again or (kept > 0) == wanted[1], what
            assert [leaf.grad is not None for leaf in leaves.values()] == list(wanted), what
            got = {part: array(leaf.grad) for part, leaf in leaves.items() if leaf.grad is not None}
            assert_close(expected, got, 0, what)


def check_regathering_saves_one_shard_and_changes_nothing(world):
    for name, recipe in RECIPES.items():
        problem, results, counts = Problem.draw(world, "column_sequence", (16,), cols=112), [], []
        for on in (False, True):
            paddle.seed(0)
            with regathering(on):
                layer = problem.layer(recipe)
            meter.reset()
            results.append(problem.run(layer))
            gathered = meter.gathered_bytes
            counts.append((saved_activations(layer, tensor(problem.own_x, world.dtype))[1], gathered))
        assert_close(*results, 0, name)
        assert counts[1][0] * world.size == counts[0][0] > 0, name
        assert counts[1][1] == 2 * counts[0][1], name


def check_regathering_at_a_size_that_mc2_takes_both_ways(world):
    problem = Problem.draw(world, "column_sequence")
    with regathering():
        compare_with_plain_layers(problem, "fp4")


def check_memory_is_flat_while_outputs_are_kept(world):
    def resident_bytes():
        gc.collect()
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    layer = parallel_layer(world, "column_sequence", np.ones([2048, 1]), np.zeros(1), "off")
    values, kept = np.ones([32, 2048], "float32"), []
    for number in range(220):
        if number == 20:
            before = resident_bytes()
        kept.append(layer(tensor(values, world.dtype)))
        kept[-1].backward(tensor(np.ones(kept[-1].shape), world.dtype))
    # Keeping the gathered inputs would take at least 50 MB.
    assert resident_bytes() - before < 12e6


if __name__ == "__main__":
    paddle.seed(0)
    logging.disable(logging.WARNING)  # recompute warns at each call without an input gradient
    run_on_backends(globals(), sys.argv[1])
