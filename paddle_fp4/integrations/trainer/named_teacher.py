"""Loads the model that `fp4_distill` names, as a teacher that runs in the layout of the Trainer's model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries import LIBRARIES
from paddle_fp4.config.libraries.rows import Library
from paddle_fp4.integrations import hub, model_files
from paddle_fp4.integrations.reader import building, tokenizer
from paddle_fp4.integrations.trainer import starting_model
from paddle_fp4.integrations.trainer.library import warn
from paddle_fp4.nn.names import without_lora

# The config keys that say how a model runs, and not which model it is. The teacher takes the student's.
_RUNNING_KEYS = (
    "tensor_parallel_degree",
    "tensor_model_parallel_size",
    "tensor_parallel_rank",
    "tensor_parallel_output",
    "sequence_parallel",
    "seq_length",
    "max_sequence_length",
    "use_cache",
    "dtype",
    "use_flash_attention",
    "_attn_implementation",
    "fuse_rms_norm",
    "use_fused_rms_norm",
    "use_fused_rope",
    "pad_token_id",  # PaddleFormers zeroes its embedding.
)


def load(name: str, trainer: Any) -> Any:
    try:
        return _load(Path(hub.find_model(name)), trainer)
    except ConfigError as error:
        raise ConfigError(f"fp4_distill: {error}") from None


def _load(folder: Path, trainer: Any) -> Any:
    student = without_lora(trainer.model)
    if (folder / hub.ADAPTER_CONFIG).is_file():
        raise ConfigError(f"{folder} is an adapter. Merge it first, with `export --recipe off`.")
    library = _library_of(student)
    builder = building.read(str(folder), None, library, type(student))
    if builder.served:
        raise ConfigError(f"{folder} is quantized or exported. Give the model that it was made from.")
    config = builder.config
    if config.vocab_size != student.config.vocab_size:
        raise ConfigError(
            f"{folder} has vocab_size={config.vocab_size}, and the model {student.config.vocab_size}. "
            "A teacher needs the same tokenizer and size."
        )
    _check_tokenizer(folder, trainer, library, config.vocab_size)
    for note in builder.notes:
        warn(f"fp4_distill: {note}")
    for key in _RUNNING_KEYS:
        if getattr(student.config, key, None) is not None:
            setattr(config, key, getattr(student.config, key))
    return builder.build()


def _library_of(model: Any) -> Library:
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    for library in LIBRARIES:
        if library.package in packages:
            return library
    raise ConfigError(f"only a library's model can have another as its teacher, not a {type(model).__name__}")


def _check_tokenizer(folder: Path, trainer: Any, library: Library, vocab_size: int) -> None:
    # `train` sets this. Only there does a vocabulary's size imply that the tokens are bytes.
    given = getattr(trainer, "fp4_tokenizer", None)
    of_teacher = tokenizer.find(model_files.search_folders(folder), library, vocab_size if given else None)
    of_student = given or _tokenizer_of(trainer, library)
    if of_student and of_teacher:
        tokenizer.check_same(of_student, of_teacher, str(folder))
    elif of_teacher:
        warn(f"The Trainer has no tokenizer, so that of the teacher in {folder} is not checked.")
    elif of_student:
        warn(f"The teacher in {folder} has no tokenizer, so it is taken to have the model's.")


def _tokenizer_of(trainer: Any, library: Library) -> tokenizer.Tokenizer | None:
    collator = getattr(trainer, "data_collator", None)
    candidates = [getattr(trainer, "tokenizer", None), getattr(trainer, "processing_class", None)]
    candidates += [getattr(collator, "tokenizer", None), getattr(collator, "keywords", {}).get("tokenizer")]
    for candidate in candidates:
        if hasattr(candidate, "get_vocab"):
            return tokenizer.of_library(candidate)
    named = starting_model.find(
        getattr(trainer.args, "model_name_or_path", None), trainer.model.config.to_dict()
    )
    folders = [named] if named else starting_model.folders_of(trainer.model)
    return tokenizer.find(
        [place for each in folders for place in model_files.search_folders(each)], library, None
    )
