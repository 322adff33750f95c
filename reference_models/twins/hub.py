"""Fetch a checkpoint's files from the Hugging Face Hub, or find them in its local cache."""

from pathlib import Path

from huggingface_hub import errors, snapshot_download

from adapterkit.errors import CannotRun

# Other copies of the same weights, such as model.fp16.safetensors.
VARIANTS = ["*.fp16[.-]*", "*.bf16[.-]*"]
REFUSALS = (401, 403, 404)


def download_files(repo_id: str, patterns: list[str]) -> Path:
    """The folder of the repository's snapshot. Offline, it holds whichever of the files are cached."""
    try:
        return Path(snapshot_download(repo_id, allow_patterns=patterns, ignore_patterns=VARIANTS))
    except errors.HFValidationError as error:
        raise CannotRun(f"{repo_id} does not exist, and is not a Hub id") from error
    except errors.HfHubHTTPError as error:
        raise CannotRun(_explained(repo_id, error)) from error
    except errors.LocalEntryNotFoundError as error:
        # The client reports most answers of the Hub as a file that is missing from the cache.
        answer = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else None
        is_refused = answer is not None and answer.response.status_code in REFUSALS
        # diffusers caches only the files that it needs, which the Hub client takes for an incomplete snapshot.
        cached = getattr(error, "snapshot_path", None)
        if cached and not is_refused and any(Path(cached).iterdir()):
            return Path(cached)
        if answer is not None:
            raise CannotRun(_explained(repo_id, answer)) from error
        raise CannotRun(f"{repo_id} is neither a folder nor in the Hub cache, and the Hub is out of reach") from error
    except Exception as error:
        raise CannotRun(f"cannot download {repo_id}: {error}") from error


def _explained(repo_id: str, answer: errors.HfHubHTTPError) -> str:
    status = answer.response.status_code
    if isinstance(answer, errors.GatedRepoError):
        return f"{repo_id} is gated: accept its terms on the Hub, then run `hf auth login`"
    if isinstance(answer, errors.DisabledRepoError):
        return f"the Hub has disabled {repo_id}"
    if isinstance(answer, errors.RepositoryNotFoundError) or status == 404:
        return f"{repo_id} is neither a folder nor a repository on the Hub. If it is private, run `hf auth login`."
    if status == 401:
        return f"the Hub refused access to {repo_id} (401): the token is missing or invalid. Run `hf auth login`."
    if status == 403:
        return (
            f"the Hub refused access to {repo_id} (403). Check that your account and its token may read it, "
            "or pass a folder that holds the checkpoint."
        )
    return f"the Hub answered with error {status} for {repo_id}. Try again later."
