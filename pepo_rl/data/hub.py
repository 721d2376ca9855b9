"""Gets models and datasets from the hub, or from its cache where it does not answer.

A dataset's files are read like local ones: `datasets` would turn 025 into 25.
"""

import contextlib
import json
import logging
import os
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar
from urllib.parse import quote

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils import parse_ratelimit_headers

from pepo_rl.errors import UserError
from pepo_rl.system.redaction import redacted

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_PATIENCE = 10.0  # seconds
_RETRY_SECONDS = (2, 10, 30)
_LONGEST_WAIT = 3600  # seconds. A hub that asks for more is reported at once

_silent: dict[str, Exception] = {}  # by endpoint: a firewall that drops packets is waited for only once


class _BusyError(UserError):
    """The file is not cached and the hub did not answer, so another try may work."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def _patient(fetch: Callable[P, T]) -> Callable[P, T]:
    """huggingface_hub backs off for files, but not for a repository's listing, which comes first."""

    @wraps(fetch)
    def retrying(*args: P.args, **kwargs: P.kwargs) -> T:
        for seconds in _RETRY_SECONDS:
            try:
                return fetch(*args, **kwargs)
            except _BusyError as busy:
                if (wait := max(seconds, busy.retry_after)) > _LONGEST_WAIT:
                    raise UserError(f"the hub asks to be tried again in {wait:,.0f} s; {busy}") from None
            log.warning("the hub is busy or silent; asking again in %.0f s", wait)
            time.sleep(wait)
            _silent.clear()
        return fetch(*args, **kwargs)

    return retrying


@_patient
def download_model(repository: str, patterns: list[str]) -> Path:
    """The folder of its top-level files that match."""
    failure = None
    try:
        _ask("model", repository, None)
    except Exception as error:
        failure = error
    try:
        return Path(
            snapshot_download(
                repository, allow_patterns=patterns, ignore_patterns=["*/*"], local_files_only=bool(failure)
            )
        )
    except Exception as error:
        raise _refusal("", "model", failure or error) from None


class HubDataset:
    """One commit of a dataset. Once downloaded, it opens again with no network."""

    @_patient
    def __init__(self, repository: str, revision: str | None) -> None:
        self.repository = repository
        listing = Path(
            constants.HF_ASSETS_CACHE, "pepo", quote(f"{repository}@{revision or 'main'}", safe="")
        )
        self._failure: Exception | None = None
        try:
            info = _ask("dataset", repository, revision)
        except Exception as error:
            self._failure = error
            if isinstance(error, errors.RevisionNotFoundError):
                raise UserError(f"the hub's dataset has no revision {revision!r}") from None
            if not listing.is_file():
                raise _refusal("there is no such file or folder, and ", "dataset", error) from None
            self.commit, self.names = json.loads(listing.read_text())
            return
        self.commit, self.names = info.sha, [file.rfilename for file in info.siblings or ()]
        with contextlib.suppress(OSError):  # the cache may be read-only
            listing.parent.mkdir(parents=True, exist_ok=True)
            draft = listing.with_name(f"{listing.name}.{os.getpid()}")
            draft.write_text(json.dumps([self.commit, self.names]))
            draft.replace(listing)

    @_patient
    def download(self, name: str) -> str:
        try:
            return hf_hub_download(
                self.repository,
                name,
                repo_type="dataset",
                revision=self.commit,
                local_files_only=bool(self._failure),
            )
        except Exception as error:
            refusal = _refusal(f"{name} is not in the cache, and ", "dataset", self._failure or error)
            self._failure = None if isinstance(refusal, _BusyError) else self._failure
            raise refusal from None


def _ask(kind: str, repository: str, revision: str | None) -> Any:
    """Asks the hub once. It may raise any exception, as the HTTP library's own come through."""
    if constants.ENDPOINT in _silent:
        raise _silent[constants.ENDPOINT]
    began = time.monotonic()
    try:
        return HfApi().repo_info(repository, repo_type=kind, revision=revision, timeout=_PATIENCE)
    except Exception as error:
        if time.monotonic() - began > _PATIENCE / 2 and not isinstance(error, errors.HfHubHTTPError):
            _silent[constants.ENDPOINT] = error
        raise


def _refusal(opening: str, kind: str, error: Exception) -> UserError:
    causes = [error, error.__cause__]
    replies = [cause.response for cause in causes if isinstance(cause, errors.HfHubHTTPError)]
    busy = [reply.headers for reply in replies if reply.status_code == 429 or reply.status_code >= 500]
    if not busy and error not in _silent.values():
        return UserError(opening + _explain(kind, error))
    return _BusyError(opening + _explain(kind, error), max(map(_retry_after, busy), default=0))


def _retry_after(headers: Mapping[str, str]) -> float:
    """In seconds. The hub writes RateLimit, and a proxy Retry-After, which may be a date."""
    limit, after = parse_ratelimit_headers(headers), headers.get("Retry-After", "").strip()
    if limit and not limit.remaining:
        return limit.reset_in_seconds + 1
    if date := parsedate_tz(after):
        return mktime_tz(date) - time.time() + 1
    return int(after) if after.isdecimal() else 0


def _explain(kind: str, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"the hub's {kind} is gated: accept its terms there, then set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the hub has no {kind} of that name that you may read"
    cause = redacted(str(error)).strip().partition("\n")[0]
    return (
        f"the hub did not serve it ({type(error).__name__}: {cause}). "
        "For a node with no network, run `pepo fetch` with the same settings on one that has it"
    )
