"""Holds a Hub dataset to the commit that was asked for.

After any failure, `datasets` takes whichever commit it cached last, and drops the cause.
"""

import re
import sys
import time
from pathlib import Path
from typing import Any

from quant.config import DataSource
from quant.errors import InputError

_COMMIT = re.compile("[0-9a-f]{40}")
_REPOSITORY = re.compile(r"(?:hf://datasets/)?([\w.-]+(?:/[\w.-]+)?)")
_WAITS_S = (1.0, 2.0, 4.0)


def pinned_builder(source: DataSource, **options: Any) -> Any:
    """The dataset's builder, at the source's revision. A cached commit is used only if it is that one."""
    import datasets
    from datasets.packaged_modules.cache.cache import Cache
    from huggingface_hub import constants

    if not (named := _REPOSITORY.fullmatch(source.path)) or Path(source.path).is_dir():
        return datasets.load_dataset_builder(source.path, source.config, **options)
    repo, revision = named[1], source.revision or "main"
    offline = constants.HF_HUB_OFFLINE or datasets.config.HF_HUB_OFFLINE
    commit, failure = (None, "HF_HUB_OFFLINE is set") if offline else _ask_hub(repo, source.revision)
    if commit:
        builder = datasets.load_dataset_builder(repo, source.config, revision=source.revision, **options)
        if builder.hash == commit:
            return builder
        failure = "the Hub failed to serve it"

    commit = commit or _known_commit(repo, revision)
    missing = f"revision {revision} of the dataset {repo} is not in the local cache, and {failure}"
    names = {"repo_id": repo, "dataset_name": repo.rpartition("/")[2], **options}
    try:
        builder = Cache(**names, config_name=source.config, version="auto", hash="auto")
    except ValueError as error:
        raise InputError(f"{missing} ({error})") from None
    if commit and commit != builder.hash:
        builder = Cache(**names, config_name=builder.config.name, version=builder.config.version, hash=commit)
    if not Path(builder.cache_dir).is_dir() or (source.revision and not commit):
        raise InputError(missing)
    if not offline and revision != commit:
        print(
            f"warning: the dataset {repo} is taken at its cached commit {builder.hash[:12]}, since {failure}",
            file=sys.stderr,
        )
    return builder


def _ask_hub(repo: str, revision: str | None) -> tuple[str | None, str | None]:
    """The revision's commit, or else why the Hub did not tell. A refusal is an error, whatever is cached."""
    import datasets
    from huggingface_hub import HfApi, errors

    api = HfApi(endpoint=datasets.config.HF_ENDPOINT)
    for wait in (0, *_WAITS_S):
        time.sleep(wait)
        try:
            return api.dataset_info(repo, revision=revision, timeout=30).sha, None
        except errors.RevisionNotFoundError:
            raise InputError(f"the dataset {repo} has no revision {revision!r}") from None
        except errors.HFValidationError:
            raise
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            failure = f"the Hub answered {status} {error.response.reason_phrase}"
            if status not in (408, 429) and status < 500:
                raise InputError(
                    f"cannot load the dataset {repo}: {failure}; check its name, and that HF_TOKEN gives "
                    "access to it"
                ) from None
        except Exception as error:  # noqa: BLE001 - the class depends on the library's HTTP client
            failure = f"the Hub did not answer ({type(error).__name__}: {error})"
    return None, failure


def _known_commit(repo: str, revision: str) -> str | None:
    """The commit that the revision named when the Hub was last asked."""
    from huggingface_hub import constants

    if _COMMIT.fullmatch(revision):
        return revision
    ref = Path(constants.HF_HUB_CACHE, f"datasets--{repo.replace('/', '--')}", "refs", revision)
    return ref.read_text().strip() if ref.is_file() else None
