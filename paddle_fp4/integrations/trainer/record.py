"""Notes each layer's recipe beside the weights that a Trainer saves, so that `export` can repeat it."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any, NamedTuple

import paddle

from paddle_fp4.core.recipe import Recipe, describe
from paddle_fp4.core.writing import write_json
from paddle_fp4.integrations.counterparts import conversion_target
from paddle_fp4.integrations.hub import FLEX_FOLDER
from paddle_fp4.integrations.trainer import digest, input_record, saving, starting_model
from paddle_fp4.integrations.trainer.library import degree_of
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.names import usual_names, without_lora

VERSION = 2
FILES = "fp4_layers.stage*.json"


class Record(NamedTuple):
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


def of_model(model: Any, degree: int = 1) -> Record:
    """The converted layers, under the names that they have in saved weights."""
    inner = without_lora(model)
    names = usual_names(inner)
    record = Record({}, set(), degree, set(), VERSION, set())
    for own_name, layer in inner.named_sublayers(include_self=True):
        name = names[own_name]
        if isinstance(layer, QuantizedLinear):
            record.recipes[name] = layer.recipe
            if layer.is_overridden:
                record.overridden.add(name)
            if "experts" in name and layer.site.ranks == 1 < degree:
                record.unsplit.add(name)
        elif "experts" in name and isinstance(conversion_target(layer), type):
            record.spared.add(name)
    return record


def recipes_of(model: Any) -> dict[str, Recipe]:
    return of_model(model).recipes


def write_on_save(trainer: Any, converted: bool) -> None:
    """Give each save all that `export` needs. An earlier run's files go, even in an unquantized run."""
    start = starting_model.Files(trainer)

    def write(folder: Path) -> None:
        step = trainer.state.global_step
        if trainer.args.should_save:
            if _has_only_flex_weights(folder):
                _write_configs(trainer.model, folder)
            start.write(folder)
        input_record.write(trainer.model, folder, step)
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
    # PaddleFleet's models have both.
    config: Any = getattr(model, "config_to_save", None) or getattr(model, "config", None)
    if hasattr(config, "save_pretrained"):
        copy.deepcopy(config).save_pretrained(str(folder))


def _write_stage(trainer: Any, folder: Path, converted: bool, step: int) -> None:
    """Each pipeline stage has a file, so no rank waits unless ranks hold different experts."""
    args = trainer.args
    degree, stages = degree_of(args, "tensor"), degree_of(args, "pipeline")
    stage, is_first_shard = max(args.pipeline_parallel_rank, 0), args.tensor_parallel_rank <= 0
    record = of_model(trainer.model, degree)
    is_wanted = converted or bool(record.recipes)
    digests = digest.of_model(trainer.model, degree) if is_wanted and is_first_shard else {}
    has_spread_experts = getattr(args, "use_expert_parallel", False) or degree_of(args, "expert") > 1
    if has_spread_experts and paddle.distributed.get_world_size() > 1:
        digests = _join_ranks(stage, record, digests)
    if not (args.should_save_model_state and is_first_shard):
        return

    names = [FILES.replace("*", str(number)) for number in range(stages)]
    for path in folder.glob(FILES):
        if path.name not in names:
            path.unlink(missing_ok=True)
    if not (converted or record.recipes):
        (folder / names[stage]).unlink(missing_ok=True)
        return
    contents = {
        "version": VERSION,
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
            # Stacks have one name on all ranks, and the lowest rank has the first expert.
            joined = other_digests | joined
    return joined
