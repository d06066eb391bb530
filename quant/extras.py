"""The optional dependencies, and the one error that names a missing extra."""

from importlib.util import find_spec

from quant.errors import InputError

EXTRAS = {
    "compressed-tensors": ("compressed_tensors",),
    "gcs": ("gcsfs",),
    "s3": ("s3fs",),
    "tasks": ("accelerate", "lm_eval"),
}
"""Each extra of pyproject.toml, with the modules that it installs."""


def require_extra(extra: str, purpose: str) -> None:
    """Raises an error that says what to install, unless the extra is there. It imports none of its modules."""
    if missing := [module for module in EXTRAS[extra] if find_spec(module) is None]:
        raise InputError(
            f"{purpose} needs {' and '.join(missing)}, from the extra `{extra}`: "
            f"pip install 'quantsweep[{extra}]'"
        )
