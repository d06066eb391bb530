"""Turns a spec into trials. Models are identified by their content, and each dataset is loaded once."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from orchestrator.planning.dtypes import for_gpus
from orchestrator.planning.inputs import Inputs
from orchestrator.spec import SweepSpec
from quant.config import CalibrationConfig, DatasetConfig, MethodConfig
from quant.config.model import ResolvedModel
from quant.config.settings import DatasetStart
from quant.config.trial import DEFAULT_WINDOW, Trial, make_trial
from quant.data import ChatData, Data, MixedData, load_calibration, load_data
from quant.data.corpus import RACE_WINDOW, given
from quant.data.identity import data_inputs, fingerprint_for
from quant.data.load import lacks_calibration
from quant.errors import InputError
from quant.models.sources import resolve_model

Device = Literal["cpu", "cuda"]
Need = Literal["calibration", "search"]
_TOKENS_PER_INPUT = 2  # of the widest layer. A Hessian from fewer is mostly noise.
_MOST_DEFAULT_WINDOWS = 32  # up to here, the same sample of a large file is read


@dataclass
class Corpus:
    """What a worker needs of one dataset. Searches race on the calibration data."""

    scored: Data
    calibration: Data | None = None
    reserved: int = 0
    """Calibration takes this many of the calibration data's windows, and a search does not race on them."""
    raced: bool = False
    window: int | None = None
    """If `reserved` is only the default, the spec's window, by which a wide model gets more."""

    def reserved_for(self, model: ResolvedModel) -> int:
        """The windows that one model is calibrated on."""
        if self.window is None or model.shape is None or model.kind != "text":
            return self.reserved
        tokens = _TOKENS_PER_INPUT * max(model.shape.hidden, model.shape.intermediate)
        window = min(self.window, model.max_positions or self.window)
        return max(self.reserved, min(-(-tokens // window), _MOST_DEFAULT_WINDOWS))


@dataclass
class Plan:
    """A spec's trials without their device, which is known only once the cluster is."""

    spec: SweepSpec
    combinations: list[tuple[ResolvedModel, DatasetConfig, MethodConfig]]
    corpora: dict[str, Corpus]
    """The keys are the datasets' labels."""
    inputs: Inputs = field(default_factory=Inputs)

    @property
    def models(self) -> list[ResolvedModel]:
        """Each model that has a trial."""
        return list({model.name: model for model, _, _ in self.combinations}.values())

    def trials(self, device: Device, device_names: Collection[str] = ()) -> list[Trial]:
        """The trials as they run on this device, and on GPUs of these names where those are known."""
        trials = []
        typed = {
            model.name: for_gpus(model, device_names if device == "cuda" else ()) for model in self.models
        }
        of_data: dict[tuple[str, str, bool], dict[str, str]] = {}
        with _all_problems() as attempt:
            for model, dataset, method in self.combinations:
                corpus = self.corpora[dataset.name]
                with attempt():
                    if (key := (model.name, dataset.name, method.calibrated)) not in of_data:
                        other = corpus.calibration if method.calibrated else None
                        of_data[key] = data_inputs(model, self.spec.eval, corpus.scored, other)
                    trial = make_trial(
                        typed[model.name],
                        dataset,
                        fingerprint_for(corpus.scored, model, self.spec.seed),
                        method,
                        device=device,
                        eval=self.spec.eval,
                        layers=self.spec.layers,
                        calibration=(self.spec.calibration or CalibrationConfig()).model_copy(
                            update={"windows": corpus.reserved_for(model)}
                        ),
                        calibration_fingerprint=fingerprint_for(corpus.calibration, model, self.spec.seed)
                        if corpus.calibration
                        else None,
                        seed=self.spec.seed,
                        inputs=self.inputs.of(method, self.spec.eval) | of_data[key],
                        chats=isinstance(given(corpus.scored), ChatData),
                    )
                    trials.append(trial)
        return trials


def make_plan(spec: SweepSpec, only: str | None = None) -> Plan:
    """Resolves and loads what the spec's trials need. One error lists all the problems that it finds."""
    wanted = list(spec.combinations(only))
    if not wanted:
        raise InputError(f"no trial matches --only {only}" if only else "`exclude` drops every trial")
    models: dict[str, ResolvedModel] = {}
    datasets: dict[str, DatasetConfig] = {}
    corpora: dict[str, Corpus] = {}
    needy = _needing_calibration(spec)
    with _all_problems() as attempt:
        for model in dict.fromkeys(model for model, _, _ in wanted):
            with attempt():
                models[model.name] = resolve_model(model)
        for dataset in dict.fromkeys(dataset for _, dataset, _ in wanted):
            with attempt():
                datasets[dataset.name], scored = _load_scored(spec, dataset, needy.get(dataset.name))
                corpora[dataset.name] = Corpus(_for_run(scored, spec), raced=spec.search is not None)

    paired = [
        (models[m.name], datasets[d.name], c)
        for m, d, c in wanted
        if models[m.name].kind == corpora[d.name].scored.kind
    ]
    _refuse_unpaired(spec, only, models, corpora, paired)
    searched = spec.search is not None
    calibrated = dict.fromkeys(
        dataset
        for model, dataset, method in paired
        if method.calibrated or (searched and model.kind == "text" and method.quantizes)
    )
    with _all_problems() as attempt:
        for dataset in calibrated:
            with attempt():
                corpus = corpora[dataset.name]
                corpus.calibration = _for_run(
                    load_calibration(dataset, spec.calibration, corpus.scored), spec
                )
                settings = spec.calibration or CalibrationConfig()
                corpus.reserved = settings.windows
                if "windows" not in settings.model_fields_set:
                    corpus.window = spec.eval.window or DEFAULT_WINDOW
        for model, dataset in dict.fromkeys((model, dataset) for model, dataset, _ in paired):
            with attempt():
                data_inputs(model, spec.eval, corpora[dataset.name].scored, corpora[dataset.name].calibration)
    return Plan(spec, paired, corpora)


def _for_run(data: Data, spec: SweepSpec) -> Data:
    """Text that a model writes gets its tokens once the run has started."""
    if not isinstance(data, MixedData):
        return data
    if spec.search is not None:
        length = None if spec.search.has_goal else RACE_WINDOW
        data = replace(data, race_windows=spec.search.max_windows, race_length=length)
    return replace(data, written={})


def _needing_calibration(spec: SweepSpec) -> dict[str, Need]:
    """The datasets that the whole spec calibrates or searches on. `--only` must not change what is scored."""
    needs: dict[str, Need] = {}
    for _, dataset, method in spec.combinations():
        if method.calibrated:
            needs[dataset.name] = "calibration"
        elif spec.search is not None and method.quantizes:
            needs.setdefault(dataset.name, "search")
    return needs


def _load_scored(spec: SweepSpec, dataset: DatasetConfig, need: Need | None) -> tuple[DatasetConfig, Data]:
    """The dataset as its trials store it, with what is read and held out of it settled, and its scored part."""
    if spec.eval.max_tokens:
        dataset = DatasetStart(**dataset.model_dump(), max_tokens=spec.eval.max_tokens)
    if need and not dataset.hold_out and lacks_calibration(dataset, spec.calibration):
        # Speech is never searched, so a search alone takes nothing from it.
        if need == "search" and (whole := load_data(dataset, spec.eval.max_samples)).kind == "speech":
            return dataset, whole
        dataset = dataset.model_copy(update={"hold_out": True})
    return dataset, load_data(dataset, spec.eval.max_samples)


def _refuse_unpaired(
    spec: SweepSpec,
    only: str | None,
    models: dict[str, ResolvedModel],
    corpora: dict[str, Corpus],
    paired: list[tuple[ResolvedModel, DatasetConfig, MethodConfig]],
) -> None:
    if only and paired:
        return  # `--only model=x` leaves out the other models, and so their datasets' partners
    used_models = {model.name for model, _, _ in paired}
    used_datasets = {dataset.name for _, dataset, _ in paired}
    lone = [
        f"{name} is a {model.kind} model, and {spec.name} has no {model.kind} dataset for it"
        for name, model in models.items()
        if name not in used_models
    ] or [
        f"{name} is a {corpus.scored.kind} dataset, and {spec.name} has no {corpus.scored.kind} model for it"
        for name, corpus in corpora.items()
        if name not in used_datasets
    ]
    raise_together(lone)


def raise_together(problems: list[str]) -> None:
    """Raises one error that lists each distinct problem, if there are any."""
    distinct = list(dict.fromkeys(problems))
    if len(distinct) > 1:
        raise InputError("\n  ".join([f"{len(distinct)} problems:", *distinct]))
    if distinct:
        raise InputError(distinct[0])


@contextmanager
def _all_problems() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    problems: list[str] = []

    @contextmanager
    def attempt() -> Iterator[None]:
        try:
            yield
        except InputError as error:
            problems.append(str(error))

    yield attempt
    raise_together(problems)
