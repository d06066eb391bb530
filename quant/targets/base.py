"""The records of a container and of a runtime. They import no library, and name their heavy code as `module:name`."""

import pkgutil
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from quant.errors import UnsupportedError

WHOLE_FILE_SETTINGS = frozenset(
    {"target_mb", "tune", "tune_batch", "damping", "fold_scales", "sequential", "guided", "reallocate"}
)
"""Those of a method that gives every matrix of a runtime's file a type."""


class Conditions(NamedTuple):
    """What a runtime needs to compute what was scored."""

    hardware: tuple[str, ...] = ()
    """Such as `SM80+` and `TP 1/2`."""
    options: tuple[str, ...] = ()
    """Each is a flag of the server, with its value."""
    dtype: str | None = None

    def __str__(self) -> str:
        return ", ".join(filter(None, [*self.hardware, *self.options, self.dtype]))

    def met_by(self, capability: int) -> bool:
        """Whether a GPU of this compute capability will do.

        >>> [Conditions((gpus, "TP 1")).met_by(90) for gpus in ("SM89+", "SM100+", "SM75 to SM90", "SM80")]
        [True, False, True, False]
        """
        ranges = (re.fullmatch(r"SM(\d+)(?:(\+)| to SM(\d+))?", each) for each in self.hardware)
        return all(
            int(each[1]) <= capability and (each[2] or capability <= int(each[3] or each[1]))
            for each in ranges
            if each
        )


def read_runs_on(entries: Iterable[str] | None) -> dict[str, Conditions]:
    """The runtimes that a row's `runs_on` names, with their conditions. `Verdict.runs_on` writes it.

    >>> read_runs_on(["server (SM80+, --backend x)"])
    {'server': Conditions(hardware=('SM80+',), options=('--backend x',), dtype=None)}
    """
    found = {}
    for name, _, rest in (entry.partition(" (") for entry in entries or ()):
        parts = list(filter(None, rest.removesuffix(")").split(", ")))
        options = tuple(part for part in parts if part.startswith("--"))
        dtype = next((part for part in parts if re.fullmatch(r"b?float\d+", part)), None)
        found[name] = Conditions(tuple(p for p in parts if p not in (*options, dtype)), options, dtype)
    return found


def noted_causes(notes: str | None, *names: str) -> list[str]:
    """The sentences of a row's notes that say why one of these runtimes or containers does not take it."""
    claims = (sentence.partition(", because ") for sentence in re.split(r"(?<=\.)\s+", notes or ""))
    return ["".join(parts) for parts in claims if parts[1] and any(n in parts[0].lower() for n in names)]


class Speed(NamedTuple):
    """Tokens per second."""

    prompt: float
    generation: float
    protocol: str
    """A sentence on what was timed, and where."""


@dataclass(frozen=True)
class Runtime:
    """A program that serves the files of one container."""

    name: str
    """As `--for` and `runs_on` give it."""
    title: str
    container: str
    command: tuple[str, ...]
    """It serves the path that follows."""
    menu: str
    """Its `Menu`, which has its usual choice and the candidates of `auto`."""
    support: Callable[[Any], Conditions] = lambda model: Conditions()
    """Judges a model as its container describes it. It raises `UnsupportedError` with the cause of a rejection."""
    remarks: Callable[[Any], list[str]] = lambda model: []
    """Sentences on where its arithmetic is known to differ from what was scored."""
    rejects: str = "rejects it"
    limits: str | None = None
    """A sentence on what it takes. If it has one, it rejects so much that rows do not note each cause."""
    timer: tuple[str, str] | None = None
    """The program that times a file, and the function from their paths, threads and `kv_cache` to a `Speed`."""
    memory: str | None = None
    """The function that foresees its `Memory`. Without one, `auto` takes no `--fit`."""
    gpus: Mapping[str, int] = field(default_factory=dict)
    """If its kernels depend on the GPU, the compute capability of each that it knows by name."""

    def serve(self, path: str, conditions: Conditions) -> list[str]:
        """The words of the command that serves an export."""
        dtype = ["--dtype", conditions.dtype] if conditions.dtype else []
        return [*self.command, path, *" ".join(conditions.options).split(), *dtype]


class Verdict(NamedTuple):
    """Which runtimes load a model, and on what conditions."""

    loads: Mapping[str, Conditions] = {}
    notes: tuple[str, ...] = ()
    """Whole sentences on why a runtime is missing, or on where it differs."""
    unnoted: tuple[str, ...] = ()
    """Those of the runtimes that have `limits`."""

    @classmethod
    def of(cls, runtimes: Iterable[Runtime], model: Any) -> Self:
        loads, notes, unnoted = {}, list[str](), list[str]()
        for runtime in runtimes:
            try:
                loads[runtime.name] = runtime.support(model)
                notes += runtime.remarks(model)
            except UnsupportedError as cause:
                sentence = f"{runtime.title} {runtime.rejects}, because {cause}."
                (unnoted if runtime.limits else notes).append(sentence)
        return cls(loads, tuple(notes), tuple(unnoted))

    @property
    def runs_on(self) -> list[str]:
        """The column of that name."""
        return [f"{name} ({needs})" if any(needs) else name for name, needs in self.loads.items()]


@dataclass(frozen=True)
class ContainerInfo:
    """One format of `export`, as commands and plans see it."""

    name: str
    implementation: str
    """Its subclass of `Container`."""
    purpose: str
    """What loads it, for the help."""
    runtimes: tuple[Runtime, ...] = ()
    example: tuple[str, str] = ("", "")
    """A method and its settings, which are suggested to someone who has no trial for those runtimes."""
    methods: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The methods that quantize for it alone, each with the fields of its `MethodInfo`."""
    origins: Mapping[str, str] = field(default_factory=dict)
    """For each method that a menu's usual choice may have, a sentence on whose work that row is."""
    single_file: bool = False
    """Whether one file holds the tokenizer, the chat templates and the settings too."""
    takes_gguf_template: bool = False
    """Whether a model's `gguf_template` lays its file out."""
    find_program: Callable[[str], str | None] = shutil.which
    """Gives the path of a program that its methods or its runtimes name."""

    def load(self) -> Any:
        """Its `Container`, which imports torch."""
        return pkgutil.resolve_name(self.implementation)()
