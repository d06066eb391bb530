"""What a piece of code asks of the device, seen on meta tensors."""

import contextlib
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode


@contextlib.contextmanager
def device_work():
    """Yields a list of the names of Triton's launches and of torch's operations other than views."""
    names = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view:
                names.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    def launch(kernel, *arguments, **options):
        names.append(kernel.__name__)

    with mock.patch("quant.formats.kernels.gpu.launch.launch", launch), Watch():
        yield names
