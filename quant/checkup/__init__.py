"""The checks that `quantsweep doctor` makes of one device. A check that fails raises an error."""

from collections.abc import Callable
from functools import cached_property, partial

import torch

from quant.checkup import hardware, kernels, trials
from quant.config.checkup import Result
from quant.runtime.session import Session


class Checkup:
    """Takes a worker's session's place. It opens its device only in a check, so that a bad GPU can be named."""

    device_name, device_memory_bytes = "", None

    def __init__(self, device: str, cache_bytes: int | None = None) -> None:
        self._device = device

    @cached_property
    def _session(self) -> Session:
        return Session(self._device, trials.CACHE_BYTES)

    def check(self, name: str) -> Result:
        """Makes one check. That of `device` names the others."""
        session = self._session
        device = torch.empty(0, device=session.device).device
        checks: dict[str, Callable[[], Result]] = {"arithmetic": partial(hardware.arithmetic, device)}
        if device.type == "cuda":
            checks["memory"] = partial(hardware.memory, device)
        checks |= kernels.checks_of(device) | trials.checks_of(session)
        return (
            hardware.describe(session)._replace(following=tuple(checks))
            if name == "device"
            else checks[name]()
        )
