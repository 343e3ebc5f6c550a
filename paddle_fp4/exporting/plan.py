"""Decides each linear's recipe and stored format, from how it was trained and what the caller asks for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.keys import of_recipe_argument
from paddle_fp4.config.options import Keys
from paddle_fp4.core import selection
from paddle_fp4.core.formats import BLOCK_WIDTHS
from paddle_fp4.core.recipe import PRESETS, Recipe, Scheme, describe
from paddle_fp4.core.selection import HEAD
from paddle_fp4.core.settings import Settings
from paddle_fp4.exporting.moe import is_routed, stack_of
from paddle_fp4.exporting.trained import TrainedModel
from paddle_fp4.integrations.reader.architecture import StoredLinear, kind_of

OFF = PRESETS["off"]


def recipe_keys(recipe: Recipe | str | None) -> Keys:
    if not isinstance(recipe, Recipe | str | None):
        raise TypeError(f"recipe={recipe!r} is not a recipe. It may be a Recipe or: {', '.join(PRESETS)}.")
    if recipe is None:
        return {}
    return of_recipe_argument(describe(recipe) if isinstance(recipe, Recipe) else recipe)


def choose_recipes(model: TrainedModel, asked: Keys) -> tuple[dict[str, Recipe], list[str]]:
    """Each linear's recipe, which is `off` if it stays unquantized, and warnings for the user."""
    trained = None if model.recipes is None else {n: model.recipes.get(n, OFF) for n in model.linears}
    unconverted = _unconverted_experts(model)
    about_experts = f"Training did not convert {len(unconverted)} of the experts' layers"
    if trained is not None and not asked:
        quantized = {name for name, recipe in (model.recipes or {}).items() if recipe != OFF}
        if others := quantized - trained.keys():
            raise ConfigError(
                f"{min(others)} was trained quantized, and an export quantizes neither heads nor routers. "
                "To export its master weight, give --recipe."
            )
        return trained, [f"{about_experts}. To quantize them too, give --recipe."] if unconverted else []
    settings = Settings.parse(asked)
    if settings.recipe is None:
        raise ConfigError("the model does not record a recipe. Choose one, as in --recipe nvfp4.")
    if any(HEAD in pattern.split(".") and recipe != OFF for pattern, recipe in settings.overrides):
        raise ConfigError(f"an export can't quantize {HEAD}. Leave it out of the recipe's overrides.")
    choices = selection.choose(settings, model.linears)
    recipes = {name: choice.recipe or OFF for name, choice in choices.items()}
    warnings = selection.warnings_about(settings, choices)
    if trained is not None and settings.recipe != OFF:
        # The recipe that is asked for replaces only training's main one.
        for name in model.overridden | (trained.keys() - (model.recipes or {}) - unconverted):
            if choices[name].recipe and not choices[name].override:
                recipes[name] = trained[name]
    if any(recipes[name] != OFF for name in unconverted):
        warnings.append(f"{about_experts}, and --recipe quantizes them. To leave them, add :skip=experts.")
    return recipes, warnings


def _unconverted_experts(model: TrainedModel) -> set[str]:
    """The experts' layers that training left unquantized only because it could not convert them."""
    if not model.recipes:
        return set()
    # A block with no converted layer was kept on purpose.
    blocks = {_block_of(name) for name in model.recipes}
    left = {name for name in model.linears if name not in model.recipes and _block_of(name) in blocks}
    if model.record_version == 1:  # It does not list the experts that were skipped on purpose.
        return set() if any(map(is_routed, model.recipes)) else set(filter(is_routed, left))
    spared = set(map(_as_fused, model.spared))
    return {name for name in left if "experts." in name and _as_fused(name) not in spared}


def _block_of(layer: str) -> str:
    return layer.partition(".layers.")[2].partition(".")[0]


def _as_fused(layer: str) -> tuple[str, bool]:
    """A key that is equal for an MLP's gate, its up, and the two fused."""
    return layer.rpartition(".")[0], kind_of(layer) == "down_proj"


UNQUANTIZED = "unquantized"


@dataclass(frozen=True)
class WeightPlan:
    """How a linear will be quantized and stored, as far as that is known before its weight is read."""

    recipe: Recipe
    scheme: Scheme  # the recipe's scheme, as it was in the release that trained the layer
    format: str  # nvfp4, mxfp4, fp8 or UNQUANTIZED
    ranks: int  # each quantizes its own shard
    is_as_trained: bool  # whether training quantized the weight in the same way
    splits_blocks: bool  # whether a shard ends within one of the format's blocks

    @property
    def has_nvfp4_input(self) -> bool:
        return {spec.format for spec in (*self.scheme.weight, *self.scheme.input)} == {"nvfp4"}


def make_plans(model: TrainedModel, recipes: Mapping[str, Recipe]) -> dict[str, WeightPlan]:
    plans = {name: _plan(model, linear, recipes[name]) for name, linear in model.linears.items()}
    # Servers need all experts in one format, and FP8 holds an `fp4` weight of any width.
    experts = [name for name, plan in plans.items() if is_routed(name) and plan.recipe.name == "fp4"]
    if any(plans[name].format == "fp8" and plans[name].recipe.weight for name in experts):
        plans |= {name: replace(plans[name], format="fp8") for name in experts}
    return plans


def _plan(model: TrainedModel, linear: StoredLinear, recipe: Recipe) -> WeightPlan:
    scheme, known = recipe.scheme, model.recipes
    is_as_trained = known is None or known.get(linear.name, OFF).scheme.weight == scheme.weight
    if is_as_trained and model.record_version == 1 and recipe.name in ("fp4", "nvfp4"):
        scheme = replace(scheme, weight=tuple(replace(spec, scaling="exact") for spec in scheme.weight))
    ranks = model.ranks_of(linear) if is_as_trained else 1
    shard_width = linear.inputs // ranks if linear.is_row_parallel else linear.inputs
    format = _format(scheme, shard_width)
    block = BLOCK_WIDTHS.get(format, 1)
    if linear.inputs % block:
        raise ConfigError(
            f"{linear.name} has {linear.inputs} inputs, and packed {recipe.name} needs a multiple of "
            f"{block}. Leave it unquantized with --recipe {recipe.name}:skip={kind_of(linear.name)}."
        )
    return WeightPlan(recipe, scheme, format, ranks, is_as_trained, shard_width % block != 0)


def _format(scheme: Scheme, shard_width: int) -> str:
    if not scheme.weight:
        return UNQUANTIZED
    spec = scheme.weight[-1]
    if spec.format in BLOCK_WIDTHS:
        return spec.format
    # A rounded-up channel scale is an e4m3 value times a power of two, so NVFP4's block scales can repeat it.
    is_nvfp4 = spec.scaling == "rounded_up" and shard_width % BLOCK_WIDTHS["nvfp4"] == 0
    return "nvfp4" if is_nvfp4 else "fp8"


def format_of_experts(plans: Mapping[str, WeightPlan], choices: Collection[str]) -> str:
    """transformers reads all routed experts in one format. Choose the one that leaves the fewest unpacked."""
    stacks = defaultdict(list)
    for name in filter(is_routed, plans):
        stacks[stack_of(name)].append(plans[name].format)
    uniform = (formats for formats in stacks.values() if len(set(formats)) == 1)
    counts = Counter(format for formats in uniform for format in formats if format in choices)
    return counts.most_common(1)[0][0] if counts else UNQUANTIZED


def notes_on(plans: Mapping[str, WeightPlan], model: TrainedModel) -> list[str]:
    """What the user should know of the formats that were chosen."""
    notes, known = [], model.recipes or {}
    if changed := sum(not plan.is_as_trained for plan in plans.values()):
        notes.append(f"{changed} layers were trained in another format, and come from the master weights.")
    as_fp8 = [p for p in plans.values() if p.recipe.name == "fp4" and p.recipe.weight and p.format == "fp8"]
    if as_fp8:
        is_old = as_fp8[0].scheme != as_fp8[0].recipe.scheme
        cause = "an earlier release's scales" if is_old else "a width that is no multiple of 16"
        notes.append(f"{len(as_fp8)} fp4 layers are stored as FP8, because nvfp4 can't hold {cause}.")
    tiled = [name for name, plan in plans.items() if plan.recipe.name == "nvfp4"]
    if any(known.get(name, OFF).name != "nvfp4" for name in tiled):
        notes.append(
            "nvfp4 rounds weights in 16 x 16 tiles, for pretraining. For a model that was not trained "
            "under it, --recipe nvfp4_qat loses less."
        )
    return notes
