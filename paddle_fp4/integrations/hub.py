"""Finds a model's folder, on disk or on the Hugging Face Hub, and the base model of a LoRA adapter."""

from __future__ import annotations

import re
from pathlib import Path

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError

ADAPTER_CONFIG = "lora_config.json"
FLEX_FOLDER = "model_state"  # where the weights are in PaddleFormers' checkpoints
_DOWNLOAD_PATTERNS = [
    *("*.safetensors", "*.pdparams", "*.json", "*.py", "*.jinja", "*.txt", "*.model", "*.tiktoken"),
    *("*token*", "vocab*", "additional_chat_templates/*", "README.md", "LICENSE*", "NOTICE*", "*POLICY*"),
]
# The weight file or index of a full model, as opposed to an adapter's. The name may hold a rank.
_FULL_MODEL_FILE = re.compile(
    r"(model(\.(tp|pp)\w+)?\.safetensors|model_state(\.\w+)?\.pdparams)(\.index.*\.json)?"
)


def find_model(name: str) -> str:
    """The folder of the model that `name` gives: a path, or `owner/model`, which is fetched from the Hub."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        # A mistyped path must not be sent to the Hub as a name.
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) or folder.parent.is_dir():
            raise ConfigError(
                f"no model at {name}. Give a folder, or a Hugging Face name such as owner/model."
            )
        folder = _download(name)
    if not _has_config(folder) and _has_config(folder / "model"):  # the output of `train`
        folder /= "model"
    is_flex = (folder / FLEX_FOLDER).is_dir()
    if not _has_config(folder):
        hint = f". Copy the run's into it, and its {ADAPTER_CONFIG} if it has one." if is_flex else ""
        raise ConfigError(f"{name} is not a model's folder: it has no config.json{hint}")
    file_names = [path.name for path in folder.iterdir()]
    has_weights = any(file.endswith((".safetensors", ".pdparams", ".index.json")) for file in file_names)
    if not (is_flex or has_weights):
        is_torch = any(file.startswith("pytorch_model") for file in file_names)
        hint = ". PyTorch's pickles are not read, so save it again as safetensors." if is_torch else ""
        raise ConfigError(f"{name} has no weights: expected a .safetensors or .pdparams file{hint}")
    return str(folder.resolve())


def _has_config(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / ADAPTER_CONFIG).is_file()


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_DOWNLOAD_PATTERNS))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"no model {name}: it is not a folder, and the Hugging Face Hub did not give it "
            f"({type(error).__name__})"
        ) from None


def find_base(folder: Path, given: str | None) -> str | None:
    """The folder of the model that the adapter in `folder` was trained on, or None if it is no adapter."""
    if not (folder / ADAPTER_CONFIG).is_file():
        if given:
            raise ConfigError(f"a base model was given, but {folder} is not a LoRA adapter. Leave it out.")
        return None
    if given:
        return find_model(given)
    recorded = files.read_config(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not (recorded and isinstance(recorded, str)):
        raise ConfigError(f"the adapter in {folder} does not record its base model. Give it with --base.")
    # `train` keeps a new model's base beside the adapter, and the two may have moved together.
    beside = folder.parent / "lora_base_model"
    if Path(recorded).name == beside.name and beside.is_dir():
        recorded = str(beside)
    try:
        base = find_model(recorded)
    except ConfigError as error:
        raise ConfigError(f"the adapter's base model is lost, so give it with --base: {error}") from None
    model_files = sorted(path.name for path in folder.iterdir() if _FULL_MODEL_FILE.fullmatch(path.name))
    if model_files and Path(base) != folder:
        raise ConfigError(
            f"{folder} holds both an adapter, with {ADAPTER_CONFIG}, and a whole model, {model_files[0]}. "
            f"For the model, move {ADAPTER_CONFIG} away. For the adapter, give its --base."
        )
    return base
