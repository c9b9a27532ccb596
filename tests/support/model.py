"""Downloads the model that the real engines run."""

from pathlib import Path

from huggingface_hub import snapshot_download

from support.vllm.engine import MODEL


def real_model():
    """The folder of a small model with real weights."""
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
