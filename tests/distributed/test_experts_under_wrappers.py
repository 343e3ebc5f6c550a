"""Spread experts under each of Paddle's wrappers, on four simulated devices.

Each `check_*` function runs on every rank of one launch, and is reported as a test of its own.
"""

import copy
import pickle
import traceback
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
    MixPrecisionScaler,
)
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight
from paddle.distributed.sharding import group_sharded_parallel

import paddle_fp4 as fp4
from harness import device
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations.trainer.optimizer import set_up_optimizer
from tests.reference import relative_error
from tests.tensors import array, normal, tensor

EXPERTS, WIDTH, RANKS = 4, 64, 4
STOCK = paddle.optimizer.AdamW


class Mixture(paddle.nn.Layer):
    """A shared linear, and then two of a rank's eight tokens for each expert."""

    def __init__(self, group=None, replicas=None, **options):
        super().__init__()
        self.group, self.dense = group, fp4.Linear(WIDTH, WIDTH, recipe="off")
        self.experts = fp4.GroupedLinear(
            EXPERTS, WIDTH, WIDTH, "off", expert_group=group, replica_group=replicas, **options
        )
        self.dense.weight.set_value(normal(WIDTH, WIDTH) / 8)
        self.experts.weight.set_value(share(normal(EXPERTS, WIDTH, WIDTH) / 8, group))

    def forward(self, x):
        return through(self.experts, self.dense(x), self.group)


def through(experts, x, group):
    if group is None:
        return experts(x, [2] * EXPERTS)
    counts = np.full([group.nranks, EXPERTS // group.nranks], 2)
    y = experts(fp4.all_to_all(x, counts, counts, group), counts.sum(0))
    return fp4.all_to_all(y, counts, counts, group, reverse=True)


def share(whole, group):
    return np.split(whole, group.nranks)[group.rank] if group else whole


def backward(model, batch, size=1.0):
    """The experts' gradients differ in size, so that each rank's own norm would too."""
    x = normal(8, WIDTH, seed=batch) * np.repeat([1, 3, 10, 30], 2)[:, None]
    y = model(tensor(x))
    (y.astype("float32") * tensor(size * normal(8, WIDTH, seed=50 + batch))).sum().backward()


def mean_gradient(batches):
    whole = Mixture()
    for batch in batches:
        backward(whole, batch, 1 / len(batches))
    return whole


def adamw(cls, model, clip):
    """With no momentum and a large epsilon, a step shows the size of its own clipped gradient."""
    return cls(
        0.1,
        beta1=0.0,
        beta2=0.0,
        epsilon=1.0,
        weight_decay=0.0,
        parameters=model.parameters(),
        grad_clip=clip,
    )


def moves(model, optimizer):
    before = [array(weight) for weight in model.parameters()]
    optimizer.step()
    return [array(weight) - old for weight, old in zip(model.parameters(), before, strict=True)]


def assert_moves_as_one_process(found, batches, group, limit=1e-3):
    whole = mean_gradient(batches)
    *dense, experts = moves(whole, adamw(STOCK, whole, paddle.nn.ClipGradByGlobalNorm(1.0)))
    for got, wanted in zip(found, (*dense, share(experts, group)), strict=True):
        assert relative_error(got, wanted) < limit


def on_all_ranks(values):
    gathered = []
    dist.all_gather(gathered, tensor(values))
    return [array(each) for each in gathered]


@cache
def pairs():
    """An expert group of two ranks, and its replica group."""
    rank = dist.get_rank()
    experts = [dist.new_group([first, first + 1]) for first in (0, 2)]
    replicas = [dist.new_group([first, first + 2]) for first in (0, 1)]
    return experts[rank // 2], replicas[rank % 2]


def start_fleet(**degrees):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, **degrees}
    fleet.fleet._hcg = fleet.base.topology._HYBRID_PARALLEL_GROUP = None
    fleet.init(is_collective=True, strategy=strategy)
    return fleet.get_hybrid_communicate_group(), strategy


def check_a_checkpoint_has_all_experts_with_their_state_and_loads_under_any_degree(folder):
    def build(seed, recipe, frozen, group=None, replicas=None):
        paddle.seed(seed)
        layer = fp4.GroupedLinear(EXPERTS, WIDTH, WIDTH, recipe, expert_group=group, replica_group=replicas)
        x = tensor(normal(8, WIDTH, seed=seed + dist.get_rank()), grad=True)
        through(layer, x, group).sum().backward()
        if frozen:
            layer.weight.stop_gradient = True
            fp4.freeze(layer)
        return layer

    for recipe, frozen in (("fp8", False), ("nvfp4", True)):
        saved, path = build(0, recipe, frozen, dist.get_group()), f"{folder}/{recipe}"
        dist.save_state_dict(saved.sharded_state_dict("experts."), path)
        own = {key: value.numpy() for key, value in saved.state_dict().items() if "header" not in key}
        assert any("fp4_state" in key for key in own) and any("packed_weight" in key for key in own) == frozen
        everyones = []
        dist.all_gather_object(everyones, own)
        for group, replicas in ((dist.get_group(), None), pairs(), (None, None)):
            loaded = build(10, recipe, frozen, group, replicas)
            dist.load_state_dict(loaded.sharded_state_dict("experts."), path)
            for key in own:
                whole = np.concatenate([theirs[key] for theirs in everyones])
                np.testing.assert_array_equal(loaded.state_dict()[key].numpy(), share(whole, group), key)
            x = tensor(normal(8, WIDTH))
            np.testing.assert_array_equal(
                *(array(through(*each)) for each in ((loaded, x, group), (saved, x, dist.get_group())))
            )

    other = build(10, "nvfp4_qat", True, dist.get_group())
    header = "experts.packed_weight.weight.header"
    dist.load_state_dict({header: other.sharded_state_dict("experts.")[header]}, f"{folder}/nvfp4")
    with pytest.raises(ValueError, match="The loaded packed experts have the header"):
        other(tensor(normal(1, WIDTH)), [1])


def check_packed_moments_and_master_weights_load_under_another_degree(folder):
    def train(cls, group, replicas, batches, then=None):
        model = paddle.amp.decorate(Mixture(group, replicas), level="O2", dtype="bfloat16")
        model.dense.weight.stop_gradient = model.dense.bias.stop_gradient = True
        optimizer = cls(0.01, parameters=[model.experts.weight], multi_precision=True)
        for batch in batches:
            if batch == 2:
                weights = model.sharded_state_dict()
                then(weights | optimizer.sharded_state_dict(weights), f"{folder}/{cls.__module__}")
                before = array(model.experts.weight)
            with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
                backward(model, RANKS * batch + dist.get_rank())
            optimizer.step(), optimizer.clear_grad()
        return array(model.experts.weight) - before

    for cls in (STOCK, fp4.AdamW):
        unbroken = np.concatenate(
            on_all_ranks(train(cls, dist.get_group(), None, range(4), dist.save_state_dict))
        )
        resumed = train(cls, *pairs(), [9, 2, 3], dist.load_state_dict)
        # bf16 weights round each move, and fp4.AdamW rounds by an element's place in its share.
        assert relative_error(resumed, share(unbroken, pairs()[0])) < 0.15


def check_a_plain_state_dict_is_refused_by_a_distributed_checkpoint(folder):
    model = Mixture(dist.get_group())
    dist.save_state_dict(model.sharded_state_dict(), f"{folder}/whole")
    for function, path in ((dist.save_state_dict, "plain"), (dist.load_state_dict, "whole")):
        with pytest.raises(ValueError, match=r"experts.weight holds one rank's share.*sharded_state_dict"):
            function(model.state_dict(), f"{folder}/{path}")


def check_a_checkpoint_with_other_experts_than_the_layers_is_refused(folder):
    one_share = fp4.GroupedLinear(1, WIDTH, WIDTH, "off")
    dist.save_state_dict(one_share.sharded_state_dict(), f"{folder}/share")
    with pytest.raises(ValueError, match="The checkpoint has 1 experts in weight, and the layer has 4"):
        dist.load_state_dict(Mixture(dist.get_group()).experts.sharded_state_dict(), f"{folder}/share")


def check_flat_slices_of_a_stack_load_as_split_param_cuts_them(folder):
    paddle.seed(0)
    layer = fp4.GroupedLinear(EXPERTS, 8, 16, "off")
    dist.save_state_dict(layer.sharded_state_dict(), f"{folder}/stack")
    # Each of the first three begins and ends in the first row of an expert.
    start, stop = [0, 130, 260, 390, 512][dist.get_rank() :][:2]
    flat, shape = paddle.zeros([stop - start]), (EXPERTS, 8, 16)
    entry = ShardedWeight("weight", flat, shape, shape, (0, 0, 0), True, slice(start, stop))
    dist.load_state_dict({"weight": entry}, f"{folder}/stack")
    np.testing.assert_array_equal(array(flat), array(layer.weight).ravel()[start:stop])


def check_the_gradient_is_that_of_the_mean_loss_however_the_layer_came_about(_):
    def thawed(group, replicas):
        model = Mixture(group, replicas, weight_attr=paddle.ParamAttr(trainable=False))
        model.experts.weight.stop_gradient = False
        return model

    def with_other_experts(change):
        def build(group, replicas):
            model = Mixture(group, replicas)
            model.experts = change(model.experts)
            model.experts.weight.stop_gradient = False
            return model

        return build

    def with_a_new_weight(layer):
        values, layer.weight = array(layer.weight), layer.create_parameter(layer.weight.shape)
        layer.weight.set_value(values)
        return layer

    wanted = array(mean_gradient(range(RANKS)).experts.weight.grad)
    changes = (copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), with_a_new_weight)
    for group, replicas in ((dist.get_group(), None), pairs(), (None, dist.get_group())):
        for build in (thawed, *map(with_other_experts, changes)):
            model = build(group, replicas)
            backward(model, dist.get_rank())
            assert relative_error(array(model.experts.weight.grad), share(wanted, group)) < 1e-5

        model = paddle.amp.decorate(Mixture(group, replicas), level="O2", dtype="bfloat16")
        MixPrecisionLayer(model, "bfloat16")
        for _ in range(2):
            with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
                backward(model, dist.get_rank(), 0.5)
        assert relative_error(array(model.experts.weight.main_grad), share(wanted, group)) < 0.02


def check_data_parallel_leaves_a_copy_its_own_experts_and_state(_):
    paddle.seed(dist.get_rank())
    experts = fp4.GroupedLinear(EXPERTS, WIDTH, WIDTH, "nvfp4", expert_group=dist.get_group())
    frozen = copy.deepcopy(experts)
    frozen.weight.stop_gradient = True
    fp4.freeze(frozen)
    model = paddle.nn.LayerList([paddle.nn.Linear(2, 2), experts, frozen])
    twin = copy.deepcopy(model)
    paddle.DataParallel(twin)
    for key, value in model[1:].state_dict().items():
        np.testing.assert_array_equal(twin[1:].state_dict()[key].numpy(), value.numpy(), key)


def check_the_global_norm_counts_each_expert_once_beside_replicas_and_fp8_gradients(_):
    for cls, clip in ((STOCK, fp4.ClipGradByGlobalNorm), (fp4.AdamW, paddle.nn.ClipGradByGlobalNorm)):
        for fp8 in {False, cls is fp4.AdamW}:
            model = Mixture(*pairs())
            optimizer = adamw(cls, model, clip(1.0))
            if fp8:
                optimizer.use_fp8_gradients(model)
            backward(paddle.DataParallel(model), dist.get_rank())
            found = moves(model, optimizer)
            assert_moves_as_one_process(found, range(RANKS), pairs()[0], 0.07 if fp8 else 1e-3)
            for theirs in on_all_ranks(found[0]):
                np.testing.assert_array_equal(theirs, found[0])


def check_a_trainers_own_clip_counts_them(_):
    model = Mixture(dist.get_group())
    trainer = SimpleNamespace(optimizer=adamw(STOCK, model, paddle.nn.ClipGradByGlobalNorm(1.0)))
    set_up_optimizer(trainer, Settings.parse({}))
    backward(paddle.DataParallel(model), dist.get_rank())
    assert_moves_as_one_process(moves(model, trainer.optimizer), range(RANKS), dist.get_group())


def check_recompute_sends_the_gradient_of_packed_rows_back_to_their_rank(_):
    experts = fp4.GroupedLinear(EXPERTS, WIDTH, WIDTH, "fp4", expert_group=dist.get_group())

    def gradients(run):
        x = tensor(normal(8, WIDTH, seed=dist.get_rank()), grad=True)
        experts.clear_gradients()
        y = run(lambda rows: through(experts, rows, dist.get_group()), fp4.quantize(x, clip=0.99))
        y.square().sum().backward()
        return array(x.grad), array(experts.weight.grad)

    wanted = gradients(lambda function, rows: function(rows))
    for reentrant in (True, False):
        np.testing.assert_equal(gradients(partial(recompute, use_reentrant=reentrant)), wanted)


def check_adamw_does_not_wait_for_a_rank_whose_experts_have_no_gradient(_):
    model = Mixture(dist.get_group())
    model.dense.bias.grad = paddle.full([WIDTH], 3 / 8)
    if dist.get_rank() == 1:
        model.experts.weight.grad = paddle.full([1, WIDTH, WIDTH], 4 / WIDTH)
    adamw(fp4.AdamW, model, paddle.nn.ClipGradByGlobalNorm(1.0)).step()
    assert model.dense.bias.grad.norm().item() == pytest.approx(3 / 5)


def check_an_overflow_in_one_ranks_experts_skips_a_step_on_fp8_gradients_everywhere(_):
    model = Mixture(dist.get_group())
    optimizer = adamw(fp4.AdamW, model, None)
    optimizer.use_fp8_gradients(model)
    backward(paddle.DataParallel(model), dist.get_rank())
    if dist.get_rank() == 2:
        model.experts.weight.grad = paddle.full([1, WIDTH, WIDTH], np.inf)
    assert not any(move.any() for move in moves(model, optimizer))


def check_clips_that_would_part_the_ranks_are_refused_before_any_change(_):
    model = Mixture(dist.get_group())
    backward(model, dist.get_rank())
    before = [array(x) for weight in model.parameters() for x in (weight, weight.grad)]
    with pytest.raises(ValueError, match=r"Give the optimizer paddle_fp4\.ClipGradByGlobalNorm"):
        adamw(STOCK, model, paddle.nn.ClipGradByGlobalNorm(1.0)).step()
    with pytest.raises(RuntimeError, match="clip_grad_norm_ can't see the other ranks' experts"):
        paddle.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    np.testing.assert_equal(
        [array(x) for weight in model.parameters() for x in (weight, weight.grad)], before
    )
    paddle.nn.utils.clip_grad_value_(model.parameters(), 1.0)
    assert model.experts.weight.grad.max() == 1


def check_groups_that_would_mix_or_part_the_experts_are_refused(_):
    with pytest.raises(ValueError, match="may have only this rank in common"):
        Mixture(pairs()[0], dist.get_group())
    model = Mixture(pairs()[0])
    for average in (paddle.DataParallel, lambda model: fused_allreduce_gradients(model.parameters(), None)):
        with pytest.raises(ValueError, match="Give the layer a replica_group"):
            average(model)
    for level, stage in (("os_g", 2), ("p_g_os", 3)):
        with pytest.raises(ValueError, match=f"Sharding stage {stage} needs the same weights"):
            group_sharded_parallel(model, adamw(STOCK, model, None), level)
    everyones = []
    dist.all_gather_object(everyones, model.experts)
    stray = everyones[dist.get_rank() - 1]
    stray.weight = stray.create_parameter(stray.weight.shape)  # on this device
    with pytest.raises(Exception, match="can train only on that rank"):
        stray(tensor(normal(2, WIDTH)), [1, 1]).sum().backward()


def check_fleets_hybrid_optimizer_moves_them_as_one_process(_):
    groups, _ = start_fleet(dp_degree=2, mp_degree=2)
    data, model_parallel = groups.get_data_parallel_group(), groups.get_model_parallel_group()
    layouts = (data, None), (data, model_parallel), (model_parallel, None), (model_parallel, data)
    for group, replicas in layouts:
        for cls, clip in ((STOCK, fp4.ClipGradByGlobalNorm), (fp4.AdamW, paddle.nn.ClipGradByGlobalNorm)):
            model = Mixture(group, replicas)
            optimizer = fleet.distributed_optimizer(adamw(cls, model, clip(1.0)))
            backward(fleet.distributed_model(model), data.rank)
            assert_moves_as_one_process(moves(model, optimizer), range(2), group)
    with pytest.raises(ValueError, match=r"paddle_fp4\.ClipGradByGlobalNorm"):
        fleet.distributed_optimizer(adamw(STOCK, model, paddle.nn.ClipGradByGlobalNorm(1.0))).step()


def check_the_scaler_for_main_grad_skips_everywhere(_):
    start_fleet(dp_degree=RANKS)
    model = Mixture(dist.get_group())
    MixPrecisionLayer(model, "float16")
    optimizer, scaler = MixPrecisionOptimizer(adamw(STOCK, model, None)), paddle.amp.GradScaler()
    backward(model, dist.get_rank())
    if dist.get_rank() == 3:
        model.experts.weight.main_grad.scale_(np.inf)
    before = array(model.dense.weight)
    MixPrecisionScaler(scaler).step(optimizer)
    np.testing.assert_array_equal(array(model.dense.weight), before)


def check_all_experts_differ_under_any_seeding_and_replicas_agree(_):
    start_fleet(dp_degree=2, pp_degree=2)
    seedings = (paddle.seed, lambda seed: paddle.seed(seed + dist.get_rank()))
    for seeding in (*seedings, fleet.meta_parallel.model_parallel_random_seed):
        for group, replicas in ((dist.get_group(), None), pairs()):
            seeding(3)
            layer = fp4.GroupedMLP(EXPERTS, 8, 8, expert_group=group, replica_group=replicas)
            shares = on_all_ranks(np.concatenate([array(weight) for weight in layer.parameters()]))
            assert len(np.unique(np.concatenate(shares), axis=0)) == 2 * EXPERTS
            assert replicas is None or (shares[0] == shares[2]).all()
    # Under one seed the ranks go on drawing alike, so later layers start the same on all.
    assert len(np.unique(on_all_ranks(array(paddle.randn([4]))), axis=0)) == 1


def check_sharding_takes_replicas_and_refuses_shares(_):
    groups, strategy = start_fleet(dp_degree=2, sharding_degree=2)
    data, sharding = groups.get_data_parallel_group(), groups.get_sharding_parallel_group()
    for split_param in (False, True):
        strategy.hybrid_configs["sharding_configs"].split_param = split_param
        for cls in (STOCK, fp4.AdamW):
            model = Mixture(data, sharding)
            MixPrecisionLayer(model, "bfloat16")
            optimizer = MixPrecisionOptimizer(adamw(cls, model, fp4.ClipGradByGlobalNorm(1.0)))
            optimizer = fleet.distributed_optimizer(optimizer, strategy)
            wrapped = fleet.distributed_model(model)
            # Under split_param, Paddle's first step leaves out the mean over data-parallel ranks.
            backward(wrapped, 0, size=0.0)
            optimizer.step(), optimizer.clear_grad()
            backward(wrapped, dist.get_rank())
            assert_moves_as_one_process(moves(model, optimizer), range(RANKS), data)
        model = Mixture(sharding, data)
        with pytest.raises(ValueError, match="needs the same weights on all its ranks"):
            fleet.distributed_optimizer(adamw(STOCK, model, None), strategy)


CHECKS = [name for name in globals() if name.startswith("check_")]


def _run_checks(folder):
    """Return each check's traceback, or None."""
    dist.init_parallel_env()
    outcomes = dict.fromkeys(CHECKS)
    for name in CHECKS:
        try:
            globals()[name](folder)
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
            print(outcomes[name])  # in case the ranks now wait for each other
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return device.call(
        _run_checks, str(tmp_path_factory.mktemp("checkpoints")), nproc=RANKS, kernels="native", timeout=300
    )


@pytest.mark.parametrize("check", CHECKS)
def test_on_four_ranks(outcomes, check):
    for failure in (own[check] for own in outcomes):
        assert failure is None, failure
