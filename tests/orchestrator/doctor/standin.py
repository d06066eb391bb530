"""Checks without torch. The GPU's number says how they go: 0 is sound, 1 crashes and 2 hangs."""

import os
import signal
import time

from quant.config.checkup import Result
from quant.errors import DeviceError

SESSION = f"{__name__}:ScriptedCheckup"


class ScriptedCheckup:
    device_name, device_memory_bytes = "", None

    def __init__(self, device, cache_bytes=None):
        self.gpu = os.environ.get("CUDA_VISIBLE_DEVICES")

    def check(self, name):
        if (name, self.gpu) == ("first", "1"):
            os.write(2, b"Xid 79: it has fallen off the bus\n")
            os.kill(os.getpid(), signal.SIGKILL)
        if (name, self.gpu) == ("first", "2"):
            time.sleep(600)
        if (name, self.gpu) == ("second", "1"):
            raise DeviceError(f"401 for {os.environ.get('HF_TOKEN')}")
        return Result(f"GPU {self.gpu}", following=("first", "second") * (name == "device"))
