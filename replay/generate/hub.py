"""Upload a finished data set to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from traceio.common.errors import TraceError
from traceio.text.tokenizer import first_line

_LOG_IN = "Set HF_TOKEN to a token with write access, or run `hf auth login`."


def prepare(repo: str, public: bool) -> str:
    """Prove that the upload can be made before hours go into generating, and give the repo's full name."""
    if not get_token():
        raise TraceError(f"--push-to-hub needs a Hugging Face token. {_LOG_IN}")
    api = HfApi()
    with _explained("The Hub did not accept the token", _LOG_IN):
        account = api.whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise TraceError(f"The Hugging Face token can only read. {_LOG_IN}")
    repo = repo if "/" in repo else f"{account['name']}/{repo}"
    # Only creating the repo shows whether a fine-grained token reaches it.
    with _explained(f"Cannot create the data set {repo}", "Check the name and the token's permissions."):
        api.create_repo(repo, repo_type="dataset", private=not public, exist_ok=True)
        private = api.dataset_info(repo).private
    if not public and not private:
        raise TraceError(f"The data set {repo} exists and is public. Add --public, or choose another name.")
    return repo


def push(repo: str, out: Path) -> str:
    """Replace the repo's card and train split in one commit, and give its address."""
    api = HfApi()
    files = ["README.md", *(f"data/{file.name}" for file in sorted(out.glob("data/train-*.parquet")))]
    with _explained(f"The upload to {repo} failed", f"The data is in {out}; add --resume to upload again."):
        stale = [
            CommitOperationDelete(name)
            for name in api.list_repo_files(repo, repo_type="dataset")
            if name.startswith("data/train-") and name not in files
        ]
        added = [CommitOperationAdd(name, out / name) for name in files]
        api.create_commit(repo, [*stale, *added], repo_type="dataset", commit_message="Add generated outputs")
    return f"{api.endpoint}/datasets/{repo}"


@contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client passes on its HTTP library's errors
        raise TraceError(f"{what} ({first_line(error)}). {remedy}") from error
