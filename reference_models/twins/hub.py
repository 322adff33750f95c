"""Fetch a checkpoint from the Hugging Face Hub, or find it in the local cache."""

from pathlib import Path

from huggingface_hub import snapshot_download

from adapterkit.errors import CannotRun


def download(repo_id: str, *, weights: bool) -> Path:
    patterns = ["model_index.json", "*/*.json", "*/*.txt", "*/*.model", "*/*.jinja"] + ["*/*.safetensors"] * weights
    try:
        return Path(snapshot_download(repo_id, allow_patterns=patterns))
    except Exception as error:
        raise CannotRun(f"{repo_id} is not a folder, and the Hub did not supply it: {error}") from error
