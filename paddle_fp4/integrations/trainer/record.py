"""Records, beside the weights that a Trainer saves, what `export` needs to quantize them as in training.

That is each layer's recipe, and under `nvfp4_qat` the amax of its input, for `export --activations`.
"""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any, NamedTuple

import paddle

from paddle_fp4.core.recipe import Recipe, describe
from paddle_fp4.core.writing import write_json
from paddle_fp4.integrations.counterparts import conversion_target
from paddle_fp4.integrations.hub import FLEX_FOLDER
from paddle_fp4.integrations.trainer import digest, saving, starting_model
from paddle_fp4.integrations.trainer.library import config_of, degree_of
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.names import usual_names, without_lora
from paddle_fp4.ops.state import RunningAmax

RECORD_VERSION = 2
RECORD_FILES = "fp4_layers.stage*.json"
INPUTS_VERSION = 1
INPUTS_FILES = "fp4_inputs.rank*of*.json"


class Record(NamedTuple):
    """How a model's layers were converted, by the names that they have in saved weights."""

    recipes: dict[str, Recipe]  # of the converted layers
    overridden: set[str]  # the layers whose recipe was not the run's main one
    degree: int  # of tensor parallelism
    unsplit: set[str]  # the experts that each of several tensor-parallel ranks held whole
    version: int
    spared: set[str]  # the experts that could have been converted, and were not

    def add(self, other: Record) -> None:
        self.recipes.update(other.recipes)
        self.overridden.update(other.overridden)
        self.unsplit.update(other.unsplit)
        self.spared.update(other.spared)


def record_of(model: Any, degree: int = 1) -> Record:
    inner = without_lora(model)
    names = usual_names(inner)
    record = Record(
        recipes={}, overridden=set(), degree=degree, unsplit=set(), version=RECORD_VERSION, spared=set()
    )
    for own_name, layer in inner.named_sublayers(include_self=True):
        name = names[own_name]
        if isinstance(layer, QuantizedLinear):
            record.recipes[name] = layer.recipe
            if layer.is_overridden:
                record.overridden.add(name)
            if "experts" in name and layer.fp4_config.ranks == 1 < degree:
                record.unsplit.add(name)
        elif "experts" in name and isinstance(conversion_target(layer), type):
            record.spared.add(name)
    return record


def recipes_of(model: Any) -> dict[str, Recipe]:
    return record_of(model).recipes


def input_amaxes_of(model: Any) -> dict[str, float]:
    """Return the amaxes by the layers' saved names. Stacked experts have one for each weight."""
    inner = without_lora(model)
    names = usual_names(inner)
    amaxes = {}
    for name, layer in inner.named_sublayers(include_self=True):
        if isinstance(layer, QuantizedLinear) and layer.fp4_state is not None:
            for key, state in layer.fp4_state.named_sublayers(prefix=names[name]):
                if isinstance(state, RunningAmax):
                    amaxes[key.removesuffix(".input")] = state.value
    return amaxes


def write_on_save(trainer: Any, converted: bool) -> None:
    """Add the records to each save. An earlier run's are deleted, even if this run quantizes nothing."""
    start = starting_model.StartingFiles(trainer)

    def write(folder: Path) -> None:
        step = trainer.state.global_step
        if trainer.args.should_save:
            if _has_only_flex_weights(folder):
                _write_configs(trainer.model, folder)
            start.write(folder)
        _write_input_amaxes(trainer.model, folder, step)
        _write_stage(trainer, folder, converted, step)

    saving.after_every_save(trainer, write)


def _has_only_flex_weights(folder: Path) -> bool:
    """A save for Hugging Face has its own config, which is written for its layout."""
    return (folder / FLEX_FOLDER).is_dir() and not any(folder.glob("*.safetensors"))


def _write_configs(model: Any, folder: Path) -> None:
    """A flex checkpoint has only tensors, and nothing that says which model they make."""
    if hasattr(model, "lora_config"):
        model.lora_config.save_pretrained(str(folder))
        model = model.model
    config = config_of(model)
    if hasattr(config, "save_pretrained"):
        copy.deepcopy(config).save_pretrained(str(folder))


def _write_input_amaxes(model: Any, folder: Path, step: int) -> None:
    """Each rank has seen other tokens or columns, so each writes a file."""
    rank, ranks = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    own = folder / INPUTS_FILES.replace("*of*", f"{rank}of{ranks}")
    for path in folder.glob(INPUTS_FILES):
        if path == own or not path.name.endswith(f"of{ranks}.json"):
            path.unlink(missing_ok=True)
    if amaxes := input_amaxes_of(model):
        # The step ties the file to the recipe record, whose digests tie both to the weights.
        write_json(own, {"version": INPUTS_VERSION, "step": step, "amax": amaxes})


def _write_stage(trainer: Any, folder: Path, converted: bool, step: int) -> None:
    """Write this pipeline stage's record. Ranks communicate only if they hold different experts."""
    args = trainer.args
    degree, stages = degree_of(args, "tensor"), degree_of(args, "pipeline")
    stage, is_first_shard = max(args.pipeline_parallel_rank, 0), args.tensor_parallel_rank <= 0
    record = record_of(trainer.model, degree)
    is_wanted = converted or bool(record.recipes)
    digests = digest.digests_of(trainer.model, degree) if is_wanted and is_first_shard else {}
    has_spread_experts = getattr(args, "use_expert_parallel", False) or degree_of(args, "expert") > 1
    if has_spread_experts and paddle.distributed.get_world_size() > 1:
        digests = _join_ranks(stage, record, digests)
    if not (args.should_save_model_state and is_first_shard):
        return

    names = [RECORD_FILES.replace("*", str(number)) for number in range(stages)]
    for path in folder.glob(RECORD_FILES):
        if path.name not in names:
            path.unlink(missing_ok=True)
    if not (converted or record.recipes):
        (folder / names[stage]).unlink(missing_ok=True)
        return
    contents = {
        "version": RECORD_VERSION,
        "step": step,
        "tensor_parallel_degree": degree,
        # Of a model that its user converted, some stages may have nothing to record.
        "stages": stages if converted else None,
        "layers": {name: describe(recipe) for name, recipe in record.recipes.items()},
        "overridden": sorted(record.overridden),
        "unsplit": sorted(record.unsplit),
        "spared": sorted(record.spared),
        "digests": {name: each._asdict() for name, each in digests.items()},
    }
    write_json(folder / names[stage], contents)


def _join_ranks(stage: int, record: Record, digests: dict[str, digest.Digest]) -> dict[str, digest.Digest]:
    """Add the stage's other ranks to the record, and return the digests of them all."""
    gathered: list[tuple[int, Record, dict[str, digest.Digest]]] = []
    paddle.distributed.all_gather_object(gathered, (stage, record, digests))
    joined: dict[str, digest.Digest] = {}
    for other_stage, other, other_digests in gathered:
        if other_stage == stage:
            record.add(other)
            # Stacked experts have one name on all ranks, and the lowest rank has the first expert.
            joined = other_digests | joined
    return joined
