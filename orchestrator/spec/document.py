"""A YAML or JSON file as plain data, with the line of each field, within limits."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from quant.errors import InputError

MAX_BYTES = 256_000
MAX_VALUES = 100_000
MAX_DEPTH = 20

Location = tuple[str | int, ...]
_NO_BREAK = "\N{NO-BREAK SPACE}".encode()
_NULLS = {"", "~", "null", "none"}


class Bare(str):
    """An unquoted YAML scalar. Its field decides its type, so the label `007` and the language `no` stay text."""


def bare(text: str) -> Bare | None:
    """The value of unquoted text."""
    return None if text.lower() in _NULLS else Bare(text)


@dataclass
class Document:
    """A file's data. `lines` is empty for JSON."""

    data: Any = None
    lines: dict[Location, int] = field(default_factory=dict)
    values: int = 0

    def line_of(self, location: Location) -> int | None:
        """The line of a field or, if it is missing, of the nearest section around it."""
        around = (location[:length] for length in range(len(location), 0, -1))
        return next((self.lines[place] for place in around if place in self.lines), None)


def read_document(path: Path) -> Document:
    """Reads a spec file."""
    document = Document()
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"a spec is at most {MAX_BYTES // 1000} kB")
        if path.suffix.lower() == ".json":
            document.data = json.loads(content, object_pairs_hook=_unique)
        elif (root := yaml.compose(content, yaml.SafeLoader)) is not None:
            document.data = _convert(root, (), document)
    except OSError as error:
        raise InputError(f"cannot read the spec {path}: {error.strerror}") from None
    except RecursionError:
        raise InputError(f"{path}: a spec nests at most {MAX_DEPTH} deep") from None
    except (UnicodeDecodeError, yaml.reader.ReaderError):
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        hint += "; the file holds a no-break space, which is no space to YAML" if _NO_BREAK in content else ""
        cause = " ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{path}{line}: not valid YAML: {cause}{hint}") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return document


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise InputError(f"the key {key[:80]!r} is given twice")
        mapping[key] = value
    return mapping


def _convert(node: yaml.Node, location: Location, document: Document) -> Any:
    # Aliases share nodes, so the file's size does not bound what it expands to. The count does.
    document.values += 1
    if document.values > MAX_VALUES:
        raise InputError(f"a spec holds at most {MAX_VALUES:,} values, with its aliases written out")
    if len(location) > MAX_DEPTH:
        raise InputError(f"a spec nests at most {MAX_DEPTH} deep")
    document.lines.setdefault(location, node.start_mark.line + 1)
    if isinstance(node, yaml.SequenceNode):
        return [_convert(item, (*location, index), document) for index, item in enumerate(node.value)]
    if isinstance(node, yaml.MappingNode):
        return _convert_mapping(node, location, document)
    assert isinstance(node, yaml.ScalarNode)
    if node.style is not None:
        return node.value
    if location == ("search",) and not node.value:
        return {}  # a bare `search:` asks for a search with the defaults
    return bare(node.value)


def _convert_mapping(node: yaml.MappingNode, location: Location, document: Document) -> dict[str, Any]:
    inherited: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"line {line}: a key must be a word")
        if key.value == "<<":
            merged = _convert(value, (*location, "<<"), document)
            for parent in merged if isinstance(merged, list) else [merged]:
                if not isinstance(parent, dict):
                    raise InputError(f"line {line}: << merges mappings only")
                inherited = parent | inherited
            continue
        name = key.value if "options" in location else key.value.lower()
        if name in own:
            raise InputError(f"line {line}: the key {name[:80]!r} is given twice")
        document.lines[(*location, name)] = line
        own[name] = _convert(value, (*location, name), document)
    return inherited | own
