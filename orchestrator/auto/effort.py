"""How much text and tuning `auto` spends, and how long that is likely to take."""

from dataclasses import dataclass, replace
from typing import Self

from orchestrator.planning.estimate import guessed_pace
from orchestrator.planning.workload import Workload
from quant.config.catalog import method_info
from quant.errors import InputError
from quant.targets.menu import Entry

_SHORTEST_WINDOW, _SHORTEST_BLENDED = 32, 128
_MOST_WINDOWS = 4096
_CHAT_WINDOW = 1024  # a conversation is cut at the window, and a short one would leave few replies to score
_WANTED_WINDOWS, _FEWEST_WINDOWS = 16, 12
_FEW_BITS, _FEW_BITS_STEPS = 3.0, 16


@dataclass(frozen=True)
class Effort:
    """The protocol of a search."""

    window: int
    calibration_windows: int
    validation_windows: int
    test_tokens: int
    tune: int
    finalists: int
    screen: float
    tokens_per_input: int
    """Calibration has at least so many tokens for each input of the widest layer."""
    quick: bool = False
    """Whether to leave out the races and tuning that are unlikely to change the pick, and the files beside it."""
    in_sequence: bool = False
    """Whether a tensor's codes may depend on another's, so that nothing rounded is shared between candidates."""

    def settings(self, entry: Entry, bits: float) -> Entry:
        """What a candidate gets beside its own settings, if its file has about so many `bits` for each weight.

        A few steps of tuning gain 2% or less under `target_mb` at 4 bits, and 6% to 15% below 3.
        """
        steps = self.tune
        if self.quick:
            steps = _FEW_BITS_STEPS if bits < _FEW_BITS else 0 if "target_mb" in entry else steps
        budget = "target_mb" in entry or "target_bits" in entry
        wanted: Entry = {"sequential": True, "guided": True, "reallocate": budget} if self.in_sequence else {}
        wanted["tune"] = steps and [0, steps]
        taken = method_info(entry["method"]).settings
        return {name: value for name, value in wanted.items() if value and name in taken}

    def for_width(self, columns: int) -> Self:
        """Takes more calibration windows for a model whose widest layer has this many inputs."""
        windows = -(-self.tokens_per_input * columns // self.window)
        return replace(self, calibration_windows=max(self.calibration_windows, windows))

    def for_experts(self, columns: int, share: float) -> Self:
        """The same for experts that each see this share of the tokens. They borrow, so a quarter as many will do."""
        return self.for_width(round(columns / share / 4))

    def for_window(self, window: int) -> Self:
        """The same number of tokens in windows of another length."""
        return replace(
            self,
            window=window,
            calibration_windows=min(_MOST_WINDOWS, max(4, self.calibration_windows * self.window // window)),
            validation_windows=max(4, self.validation_windows * self.window // window),
            test_tokens=-(-self.test_tokens // window) * window,
        )

    def for_text(self, held_out_tokens: int, test_tokens: int, name: str, blended: bool) -> Self:
        """Shortens the windows so that the text holds them. Unless `mixed` makes up the rest, it also takes fewer."""
        window, fewest = self.window, 1 if blended else _FEWEST_WINDOWS
        while window >= 2 * (_SHORTEST_BLENDED if blended else _SHORTEST_WINDOW) and (
            held_out_tokens < _WANTED_WINDOWS * window or test_tokens < window
        ):
            window //= 2
        if (windows := held_out_tokens // window) < fewest or test_tokens < window:
            raise InputError(
                f"{name} is too short to choose by: its held-out part has {held_out_tokens:,} tokens, and at "
                f"least {fewest * window:,} are needed. Give a longer file, or leave out --data"
            )
        wanted = self.for_window(window)
        if blended:
            return wanted
        calibration = min(wanted.calibration_windows, windows * 3 // 4)
        validation = min(wanted.validation_windows, windows - calibration)
        return replace(wanted, calibration_windows=calibration, validation_windows=validation)

    def for_chats(self, longest: int | None) -> Self:
        """Lengthens the windows, and takes fewer of them."""
        window = max(self.window, _CHAT_WINDOW)
        return self.for_window(min(window, longest or window))

    def workload(
        self,
        parameters: int,
        cores: int,
        gpus: int,
        raced: int,
        compared: int,
        tables: int,
        table_share: float,
        written: float,
        replies: int = 0,
    ) -> Workload:
        """The search's work, if so many candidates race and so many others are scored for comparison."""
        device = "cuda" if gpus else "cpu"
        return Workload(
            device,
            guessed_pace(parameters, device, cores),
            self.window,
            calibration=self.calibration_windows * self.window,
            validation=self.validation_windows * self.window,
            test=self.test_tokens,
            replies=replies,
            written=written,
            tables=tables,
            table_share=table_share,
            steps=self.tune,
            in_sequence=self.in_sequence,
            raced=raced,
            finalists=min(raced, self.finalists),
            compared=compared,
        )


EFFORTS = {
    "low": Effort(
        256, 16, 6, test_tokens=2304, tune=4, finalists=2, screen=1.25, tokens_per_input=1, quick=True
    ),
    "medium": Effort(512, 32, 16, test_tokens=16384, tune=32, finalists=2, screen=1.5, tokens_per_input=4),
    "high": Effort(2048, 64, 16, test_tokens=131072, tune=128, finalists=3, screen=2.0, tokens_per_input=16),
}
EFFORTS["max"] = replace(EFFORTS["high"], tune=512, in_sequence=True)
