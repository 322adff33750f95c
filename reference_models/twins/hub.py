"""Fetch a checkpoint's files from the Hugging Face Hub, or find them in its local cache."""

from pathlib import Path

from huggingface_hub import errors, snapshot_download

from adapterkit.errors import CannotRun

# Other copies of the same weights, such as model.fp16.safetensors.
VARIANTS = ["*.fp16[.-]*", "*.bf16[.-]*"]


def download_files(repo_id: str, patterns: list[str]) -> Path:
    """The folder of the repository's snapshot. Offline, it holds whichever of the files are cached."""
    try:
        return Path(snapshot_download(repo_id, allow_patterns=patterns, ignore_patterns=VARIANTS))
    except errors.HFValidationError as error:
        raise CannotRun(f"{repo_id} does not exist, and is not a Hub id") from error
    except errors.GatedRepoError as error:
        raise CannotRun(f"{repo_id} is gated: accept its terms on the Hub, then run `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        raise CannotRun(
            f"{repo_id} is neither a folder nor a repository on the Hub. If it is private, run `hf auth login`."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        # diffusers caches only the files that it needs, which the Hub client takes for an incomplete snapshot.
        if cached := getattr(error, "snapshot_path", None):
            return Path(cached)
        raise CannotRun(f"{repo_id} is neither a folder nor in the Hub cache, and the Hub is out of reach") from error
    except Exception as error:
        raise CannotRun(f"cannot download {repo_id}: {error}") from error
