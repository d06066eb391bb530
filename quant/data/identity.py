"""What a trial's scores depend on because of its data, besides that data's own content."""

from quant.config import EvalConfig
from quant.config.model import ResolvedModel
from quant.config.trial import Trial, digest
from quant.data import questions
from quant.data.corpus import ChatData, Data, MixedData, SpeechData, given
from quant.data.mixed import Amount
from quant.data.words import needs_own_normalizer
from quant.errors import InputError


def fingerprint_for(data: Data, model: ResolvedModel, seed: int) -> str:
    """The fingerprint of the data as one model sees it. Text that it writes depends on the model and the seed."""
    if not isinstance(data, MixedData):
        return data.fingerprint
    return digest([data.fingerprint, model.fingerprint, model.chat_template, seed])


def text_key(trial: Trial, amount: Amount) -> str:
    """Names the tokens that the trial's model writes. Blends with different data share them."""
    writer = fingerprint_for(MixedData("test"), trial.model, trial.seed)
    return f"{amount.part}-{digest([writer, trial.eval.bos, amount.count, amount.length])}"


def data_inputs(
    model: ResolvedModel, eval: EvalConfig, scored: Data, calibration: Data | None
) -> dict[str, str]:
    """The hashes that go into the id of a trial that scores and calibrates on this data."""
    found = {}
    if eval.answers and model.kind == "text":
        found["answers"] = digest([questions.IDENTITY, model.chat_template])
    if eval.task_chat_template and model.kind == "text":
        if model.chat_template is None:
            raise InputError(f"eval.task_chat_template is set, but model {model.name} has no chat template")
        found["task_template"] = model.chat_template
    if isinstance(given(scored), ChatData) or isinstance(given(calibration), ChatData):
        if model.chat_template is None:
            raise no_chat_template(model.name)
        return found | {"chat_template": model.chat_template}
    transcripts = (clip.transcript for clip in scored.clips) if isinstance(scored, SpeechData) else None
    return {"normalizer": "2"} if transcripts and needs_own_normalizer(eval.language, transcripts) else found


def no_chat_template(model: str) -> InputError:
    """The refusal of chats for a model that cannot read them."""
    return InputError(
        f"model {model} has no chat template, so it cannot be scored or calibrated on chats; use a chat model, "
        "put the template that it was trained with in its folder as chat_template.jinja, or use plain text"
    )
