"""Which recipe each linear of a model gets. It goes by names alone, so a weight file will do for a model."""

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


def matches(name: str, pattern: str) -> bool:
    """A pattern is a glob over whole parts of a dotted name: `layers.1` does not match `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


@dataclass(frozen=True)
class Choice:
    recipe: Recipe | None  # None leaves the layer alone
    reason: str = ""  # why it is left alone
    override: str | None = None  # the pattern that gave it its recipe
    kept: bool = False  # it lies in a block that must not be quantized


@dataclass(frozen=True)
class Selection:
    recipe: Recipe
    skip: tuple[str, ...] = ()
    keep_first: int = 0
    keep_last: int = 0
    overrides: tuple[tuple[str, Recipe], ...] = ()  # the last that matches wins

    def __post_init__(self) -> None:
        for name, count in (("keep_first", self.keep_first), ("keep_last", self.keep_last)):
            if isinstance(count, bool) or not isinstance(count, int) or count < 0:
                raise ValueError(f"{name}={count!r} is not a whole number of blocks. 0 keeps none.")

    def with_settings(self, settings: Settings) -> Selection:
        """Add the flags' patterns, and take their counts where this has none."""
        return Selection(
            self.recipe,
            self.skip + settings.skip,
            self.keep_first or settings.keep_first,
            self.keep_last or settings.keep_last,
            settings.overrides + self.overrides,
        )

    def choose(self, linears: Collection[str], others: Iterable[str] = ()) -> dict[str, Choice]:
        """Decide for all the linears of a whole model. Its other layers' names help to find the routers."""
        kept, mixtures = self._kept_blocks(linears), _mixtures([*linears, *others])
        return {name: self._choose(name, kept, mixtures) for name in linears}

    def _choose(self, name: str, kept: dict[tuple[str, int], str], mixtures: set[str]) -> Choice:
        if (block := _block(name)) in kept:
            return Choice(None, kept[block], kept=True)
        head = _head_part(name)
        for pattern in self.skip:
            if matches(name, pattern):
                return Choice(None, _IS_HEAD if head else f"matches the skip pattern {pattern!r}")
        spared = head or _router_part(name, mixtures)
        for pattern, recipe in reversed(self.overrides):
            # A pattern for a whole block or model is not meant for its router or its head.
            if matches(name, pattern) and (spared is None or spared in pattern.split(".")):
                return Choice(recipe, override=pattern)
        if spared is None:
            return Choice(self.recipe)
        return Choice(None, _IS_HEAD if head else "is a mixture-of-experts router")

    def _kept_blocks(self, linears: Iterable[str]) -> dict[tuple[str, int], str]:
        stacks = defaultdict(set)
        for stack, number in filter(None, map(_block, linears)):
            stacks[stack].add(number)
        kept = {}
        for stack, numbers in stacks.items():
            for key, count, last in (
                ("keep_last", self.keep_last, True),
                ("keep_first", self.keep_first, False),
            ):
                for number in sorted(numbers, reverse=last)[:count]:
                    kept[stack, number] = f"is in a block that {key}={count} keeps"
        return kept

    def warnings(self, choices: dict[str, Choice], others: Iterable[str] = ()) -> list[str]:
        """Say where the choices are unlikely to be what was meant."""
        names, found = [*choices, *others], []
        for pattern in dict.fromkeys(self.skip):
            if pattern != HEAD and not any(matches(name, pattern) for name in names):
                found.append(f"The skip pattern {pattern!r} matches no layer.{_nearest(pattern, choices)}")
        used = {choice.override for choice in choices.values()}
        for pattern in dict(self.overrides):
            if not any(matches(name, pattern) for name in choices):
                found.append(f"The override {pattern!r} matches no linear layer.{_nearest(pattern, choices)}")
            elif pattern not in used:
                found.append(
                    f"The override {pattern!r} has no effect: each layer that it matches is left alone, "
                    "or matches a later override."
                )
        if (self.keep_first or self.keep_last) and not any(map(_block, choices)):
            found.append("keep_first and keep_last have no effect: no linear lies in a numbered block.")
        return found


def _block(name: str) -> tuple[str, int] | None:
    """A name's first number, and the list that it counts in: ("llama.layers", 3)."""
    parts = name.split(".")
    return next(((".".join(parts[:i]), int(part)) for i, part in enumerate(parts) if part.isdecimal()), None)


def _head_part(name: str) -> str | None:
    """The part of a name that marks the output head. Inside a block, an `output_layer` is something else."""
    if matches(name, HEAD):
        return HEAD
    is_head = _block(name) is None and any(fnmatchcase(f".{name}", f"*.{head}") for head in _OTHER_HEADS)
    return name.rpartition(".")[2] if is_head else None


def _mixtures(names: Iterable[str]) -> set[str]:
    """The layers that hold experts."""
    found = set()
    for parts in (name.split(".") for name in names):
        found |= {".".join(parts[:i]) for i, part in enumerate(parts) if "expert" in part}
    return found


def _router_part(name: str, mixtures: set[str]) -> str | None:
    """The part of a name that marks a router. A `gate` is one only beside experts, not inside a SwiGLU."""
    parts = name.split(".")
    for i, part in enumerate(parts):
        in_mixture = ".".join(parts[:i]) in mixtures or (i > 0 and parts[i - 1].split("_")[-1] == "moe")
        if part == "router" or (in_mixture and part.split("_")[-1] == "gate"):
            return part
    return None


def _nearest(pattern: str, names: Iterable[str]) -> str:
    """Suggest the likest run of as many parts as the pattern has."""
    length, runs = pattern.count(".") + 1, {}
    for parts in (name.split(".") for name in names if name):
        for start in range(max(len(parts) - length, 0) + 1):
            run = ".".join(parts[start : start + length])
            runs[run.lower()] = run
    nearest = difflib.get_close_matches(pattern.lower(), runs, n=1, cutoff=0)
    return f" The nearest name is {runs[nearest[0]]!r}." if nearest else ""
