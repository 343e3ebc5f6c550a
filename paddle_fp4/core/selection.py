"""Which recipe each linear of a model gets. It needs only names, so it also works on a weight file."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from paddle_fp4.core.recipe import Recipe
from paddle_fp4.core.settings import Settings

HEAD = "lm_head"
# What the libraries' other models call the linear that gives the logits.
_OTHER_HEADS = (
    "output_layer",
    "generator_lm_head",
    "vocab_projector",
    "*predictions.decoder",
    "mlm_head.decoder",
    "pred_layer.proj",
)
_IS_HEAD = "is the output head"

# A transformer block: the list that holds it, and its index there. For example ("llama.layers", 3).
_Block = tuple[str, int]


def matches(name: str, pattern: str) -> bool:
    """A pattern is a glob over whole parts of a dotted name: `layers.1` does not match `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


@dataclass(frozen=True)
class Choice:
    """What is to become of one linear."""

    recipe: Recipe | None  # None if it is not to be converted
    reason: str = ""  # why not
    override: str | None = None  # the pattern that gave it its recipe
    turns_off: bool = False  # if it was converted earlier, it goes to the recipe `off`


def choose(settings: Settings, linears: Collection[str], others: Iterable[str] = ()) -> dict[str, Choice]:
    """Decide for all the linears of a whole model. The names of its other layers help to find routers."""
    kept_blocks = _kept_blocks(settings, linears)
    moe_layers = _moe_layers([*linears, *others])
    return {name: _choose_one(settings, name, kept_blocks, moe_layers) for name in linears}


def _choose_one(
    settings: Settings, name: str, kept_blocks: dict[_Block, str], moe_layers: set[str]
) -> Choice:
    if (block := _block_of(name)) in kept_blocks:
        return Choice(None, kept_blocks[block], turns_off=True)
    head = _head_part(name)
    for pattern in settings.skip:
        if matches(name, pattern):
            return Choice(None, _IS_HEAD if head else f"matches the skip pattern {pattern!r}")
    head_or_router = head or _router_part(name, moe_layers)
    for pattern, recipe in reversed(settings.overrides):
        # A pattern for a whole block or model is not meant for its router or its head.
        if matches(name, pattern) and (head_or_router is None or head_or_router in pattern.split(".")):
            return Choice(recipe, override=pattern)
    if head_or_router is None:
        return Choice(settings.recipe)
    return Choice(None, _IS_HEAD if head else "is a mixture-of-experts router")


def _kept_blocks(settings: Settings, linears: Iterable[str]) -> dict[_Block, str]:
    """Return the blocks that `keep_first` and `keep_last` leave unquantized, each with the reason."""
    indices_by_list = defaultdict(set)
    for block_list, index in filter(None, map(_block_of, linears)):
        indices_by_list[block_list].add(index)
    kept = {}
    for block_list, indices in indices_by_list.items():
        for index in sorted(indices, reverse=True)[: settings.keep_last]:
            kept[block_list, index] = f"is in a block that keep_last={settings.keep_last} keeps"
        for index in sorted(indices)[: settings.keep_first]:
            kept[block_list, index] = f"is in a block that keep_first={settings.keep_first} keeps"
    return kept


def warnings_about(settings: Settings, choices: dict[str, Choice], others: Iterable[str] = ()) -> list[str]:
    """Return a warning for each pattern or count that had no effect on the choices."""
    names = [*choices, *others]
    warnings = []
    for pattern in dict.fromkeys(settings.skip):
        if pattern != HEAD and not any(matches(name, pattern) for name in names):
            warnings.append(f"The skip pattern {pattern!r} matches no layer.{_nearest(pattern, choices)}")
    used = {choice.override for choice in choices.values()}
    for pattern in dict(settings.overrides):
        if not any(matches(name, pattern) for name in choices):
            warnings.append(f"The override {pattern!r} matches no linear layer.{_nearest(pattern, choices)}")
        elif pattern not in used:
            warnings.append(
                f"The override {pattern!r} has no effect: each layer that it matches is left alone, "
                "or matches a later override."
            )
    if (settings.keep_first or settings.keep_last) and not any(map(_block_of, choices)):
        warnings.append("keep_first and keep_last have no effect: no linear lies in a numbered block.")
    return warnings


def _block_of(name: str) -> _Block | None:
    """The first number in a layer's name is its block's index."""
    parts = name.split(".")
    for position, part in enumerate(parts):
        if part.isdecimal():
            return ".".join(parts[:position]), int(part)
    return None


def _head_part(name: str) -> str | None:
    """The part of a name that marks the output head. Inside a block, an `output_layer` is something else."""
    if matches(name, HEAD):
        return HEAD
    is_head = _block_of(name) is None and any(fnmatchcase(f".{name}", f"*.{head}") for head in _OTHER_HEADS)
    return name.rpartition(".")[2] if is_head else None


def _moe_layers(names: Iterable[str]) -> set[str]:
    """The names of the layers that hold experts."""
    found = set()
    for name in names:
        parts = name.split(".")
        found |= {".".join(parts[:position]) for position, part in enumerate(parts) if "expert" in part}
    return found


def _router_part(name: str, moe_layers: set[str]) -> str | None:
    """The part of a name that marks a router. A `gate` is one only beside experts, not inside a SwiGLU."""
    parts = name.split(".")
    for position, part in enumerate(parts):
        parent = ".".join(parts[:position])
        in_moe = parent in moe_layers or f".{parent}".endswith((".moe", "_moe"))
        if part == "router" or (in_moe and (part == "gate" or part.endswith("_gate"))):
            return part
    return None


def _nearest(pattern: str, names: Iterable[str]) -> str:
    """Suggest the piece of a layer's name that is most like the pattern, and has as many parts."""
    length = pattern.count(".") + 1
    pieces = {}
    for name in filter(None, names):
        parts = name.split(".")
        for start in range(max(len(parts) - length, 0) + 1):
            piece = ".".join(parts[start : start + length])
            pieces[piece.lower()] = piece
    nearest = difflib.get_close_matches(pattern.lower(), pieces, n=1, cutoff=0)
    return f" The nearest name is {pieces[nearest[0]]!r}." if nearest else ""
