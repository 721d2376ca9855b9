"""Downloads a hub dataset's files. They are read like local ones: `datasets` would turn 025 into 25."""

import contextlib
import json
import os
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import HfApi, constants, errors, hf_hub_download

from pepo_rl.errors import UserError

_PATIENCE = 10  # seconds


class HubDataset:
    """One commit of a dataset. Once downloaded, it opens again with no network."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self.repository = repository
        listing = Path(
            constants.HF_ASSETS_CACHE, "pepo", quote(f"{repository}@{revision or 'main'}", safe="")
        )
        try:
            info = HfApi().dataset_info(repository, revision=revision, timeout=_PATIENCE)
        except Exception as error:  # the HTTP library's own errors come through too, and it has changed
            if isinstance(error, errors.RevisionNotFoundError):
                raise UserError(f"the hub's dataset has no revision {revision!r}") from None
            if not listing.is_file():
                raise UserError(f"there is no such file or folder, and {_explain(error)}") from None
            self.commit, self.names = json.loads(listing.read_text())
            return
        self.commit, self.names = info.sha, [file.rfilename for file in info.siblings or ()]
        with contextlib.suppress(OSError):  # the cache may be read-only
            listing.parent.mkdir(parents=True, exist_ok=True)
            draft = listing.with_name(f"{listing.name}.{os.getpid()}")
            draft.write_text(json.dumps([self.commit, self.names]))
            draft.replace(listing)

    def download(self, name: str) -> str:
        try:
            return hf_hub_download(self.repository, name, repo_type="dataset", revision=self.commit)
        except Exception as error:
            raise UserError(f"{name} is not in the cache, and {_explain(error)}") from None


def _explain(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "the hub's dataset is gated: accept its terms there, and run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no dataset of that name that you may read"
    cause = str(error).strip().partition("\n")[0]
    return f"the hub did not serve it ({type(error).__name__}: {cause})"
