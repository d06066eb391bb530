"""Holds a Hub dataset to the commit that was asked for.

After any failure, `datasets` takes whichever commit it cached last, and drops the cause.
"""

import logging
import re
import time
from pathlib import Path
from typing import Any

from quant.config import DataSource
from quant.errors import InputError

_COMMIT = re.compile("[0-9a-f]{40}")
_RETRIES, _FIRST_WAIT_S = 3, 1.0

log = logging.getLogger("quant")


def pinned_builder(source: DataSource, **options: Any) -> Any:
    """The dataset's builder, at the source's revision. A cached commit is used only if it is that one."""
    import datasets
    from datasets.packaged_modules.cache.cache import Cache

    if Path(source.path).is_absolute():
        return datasets.load_dataset_builder(source.path, source.config, **options)
    commit, failure = _ask_hub(source)
    commit = commit or _known_commit(source)
    reason = failure or "the Hub is not reached"
    try:
        builder = datasets.load_dataset_builder(source.path, source.config, revision=source.revision, **options)
    except Exception as error:  # the library's errors have no common base class
        if failure:
            raise InputError(f"the dataset {source.path} is not in the local cache, and {failure}") from error
        raise
    if isinstance(builder, Cache) and commit and builder.hash != commit:
        names = {"repo_id": source.path, "dataset_name": builder.dataset_name, "config_name": builder.config.name}
        builder = Cache(**names, version=str(builder.config.version), hash=commit, **options)
    if isinstance(builder, Cache) and not (Path(builder.cache_dir).is_dir() and (commit or not source.revision)):
        raise InputError(
            f"revision {source.revision or 'main'} of the dataset {source.path} is not in the local cache, "
            f"and {reason}"
        )
    if failure and source.revision != builder.hash:
        log.warning("warning: the dataset %s is taken at its cached commit %s, since %s", source.path, builder.hash, failure)
    return builder


def _ask_hub(source: DataSource) -> tuple[str | None, str | None]:
    """The revision's commit, or else why the Hub did not tell. A refusal is an error, whatever is cached."""
    import datasets
    from huggingface_hub import HfApi, constants, errors

    if constants.HF_HUB_OFFLINE or datasets.config.HF_HUB_OFFLINE:
        return None, None
    for attempt in range(_RETRIES + 1):
        time.sleep(attempt and _FIRST_WAIT_S * 2 ** (attempt - 1))
        try:
            api = HfApi(endpoint=datasets.config.HF_ENDPOINT)
            return api.dataset_info(source.path, revision=source.revision, timeout=30).sha, None
        except errors.RevisionNotFoundError:
            raise InputError(f"the dataset {source.path} has no revision {source.revision!r}") from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            failure = f"the Hub answered {status} {error.response.reason_phrase}"
            if status not in (408, 429) and status < 500:
                raise InputError(
                    f"cannot load the dataset {source.path}: {failure}; check its name, and that HF_TOKEN "
                    "gives access to it"
                ) from None
        except errors.HFValidationError:
            return None, None  # such as an hf:// address, which only `datasets` knows
        except Exception as error:  # noqa: BLE001 - the class depends on the library's HTTP client
            failure = f"the Hub did not answer ({type(error).__name__}: {error})"
    return None, failure


def _known_commit(source: DataSource) -> str | None:
    """The commit that the revision named when the Hub was last asked."""
    from huggingface_hub import constants

    revision = source.revision or "main"
    if _COMMIT.fullmatch(revision):
        return revision
    ref = Path(constants.HF_HUB_CACHE, f"datasets--{source.path.replace('/', '--')}", "refs", revision)
    return ref.read_text().strip() if ref.is_file() else None
