"""Finds a model's config.json, and reads its settings with checks."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from kvpool_client._common.errors import ConfigError

_FILE_NAME = "config.json"
_MAX_FILE_BYTES = 16 << 20
_MAX_COUNT = 1 << 31
_MAX_LAYERS = 4096


def load_config(model: str) -> dict[str, Any]:
    """`model` is a folder, its config.json, or a name on the Hugging Face Hub."""
    path = Path(model).expanduser()
    try:
        if path.is_dir():
            path /= _FILE_NAME
        elif not (path.exists() or model.startswith((".", "/", "~")) or model.endswith(".json")):
            path = _download(model)
        with path.open("rb") as file:
            settings = json.loads(file.read(_MAX_FILE_BYTES))
    except OSError as error:
        raise ConfigError(
            f"cannot read {path}: {error.strerror}. Give the folder that has the model's "
            f"{_FILE_NAME}, or the model's name on the Hugging Face Hub."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON ({error}). Give the model's {_FILE_NAME}.") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} is not a JSON object. Give the model's {_FILE_NAME}.")
    return settings


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ConfigError(
            f"{name} is not a folder, and a model's name needs huggingface_hub. Give a folder with "
            f"its {_FILE_NAME}, or in kvpool's source folder run: pip install '.[plan]'"
        ) from None
    try:
        return Path(hf_hub_download(name, _FILE_NAME))
    except Exception as error:  # The types depend on the library's version and its HTTP client.
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{name} is not a folder, and its {_FILE_NAME} cannot be had from the Hugging Face Hub "
            f"({cause}). Check the name, set HF_TOKEN if the model is gated, or give a folder."
        ) from None


class ModelSettings:
    """A language model's settings. Each method raises ValueError for one that is missing or bad."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def count(self, *names: str, default: int | None = None, least: int = 1) -> int:
        """The first of these settings that is present, which must be a whole number."""
        name = next((name for name in names if self.get(name) is not None), None)
        if name is None and default is not None:
            return default
        if name is None:
            raise ValueError(f"it lacks {names[0]}")
        return self._checked(name, self.get(name), least)

    def counts(self, name: str) -> list[int]:
        if not isinstance(values := self.get(name), list):
            raise ValueError(f"it lacks the list {name}")
        return [self._checked(name, value, 0) for value in values]

    @property
    def layers(self) -> int:
        if (layers := self.count("num_hidden_layers", "n_layer")) > _MAX_LAYERS:
            raise ValueError(f"it has {layers} layers")
        return layers

    def layer_types(self, known: Collection[str], name: str = "layer_types") -> list[str] | None:
        """The kind of each layer, or None if the config does not list them."""
        if (types := self.get(name)) is None:
            return None
        layers = self.layers if self.get("num_hidden_layers") else None
        if not isinstance(types, list | str) or len(types) < (layers or 1):
            raise ValueError(f"its {name} does not list every layer")
        for each in types[:layers]:
            if not isinstance(each, str) or each not in known:
                raise ValueError(f"its {name} has {each!r}, which is an unknown kind of layer")
        return [*types[:layers]]

    @staticmethod
    def _checked(name: str, value: Any, least: int) -> int:
        if type(value) is not int or not least <= value < _MAX_COUNT:
            raise ValueError(f"its {name} is {value!r}, and not a whole number from {least} up")
        return value
