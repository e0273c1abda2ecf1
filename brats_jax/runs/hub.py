"""Exports on the Hugging Face Hub. Its client is imported only for an hf:// URL."""

import re
from pathlib import Path

from brats_jax.errors import UserError
from brats_jax.runtime.storage import get_cache_directory

MAX_TIMEOUT_SECONDS = 86_400  # $HF_HUB_ETAG_TIMEOUT overflows `epoll` from 25 days on.
# `Path` reduces the two slashes after the scheme to one.
_URL = re.compile(
    r"\s*hf:/+(?P<repository>[\w-][\w.-]*/[\w-][\w.-]*)(?:@(?P<revision>[\w-][\w.-]*))?"
    r"/(?P<file>(?:[^./\\][^/\\]*/)*[^/\\]+\.zip)\s*",
    re.IGNORECASE,
)


def download_export(url: Path | str) -> Path:
    """Returns the cached copy of `url`, which is `hf://OWNER/REPO[@REVISION]/FILE.zip`.

    The file is downloaded if it is new or has changed. Without a connection, the copy is used.
    """
    if not (match := _URL.fullmatch(str(url))):
        raise UserError(f"A Hub URL must be hf://OWNER/REPO[@REVISION]/FILE.zip; got {url}.")
    from huggingface_hub import constants, hf_hub_download

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    repository, revision = match["repository"], match["revision"] or "main"
    # The client's own cache holds symbolic links, whose targets would name the ensemble's members.
    directory = get_cache_directory() / "hub" / f"{repository}@{revision}"
    try:
        return Path(
            hf_hub_download(repository, match["file"], revision=revision, local_dir=directory)
        )
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split("\n\n")[-1].splitlines()[:1]).rstrip(".")
        raise UserError(
            f"Could not download {match['file']} from {repository}@{revision}: {cause}. Check "
            "the URL and your connection; `hf auth login` gives access to a private repository."
        ) from error
