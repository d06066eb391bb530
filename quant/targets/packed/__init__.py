"""quantsweep's own container, which holds every kind of stored weight as it is."""

from quant.targets.base import ContainerInfo

PACKED = ContainerInfo("packed", "quant.targets.packed.container:Packed", "quantsweep.load_quantized")
