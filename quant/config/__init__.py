"""Settings, the catalog of methods, a trial and a measurement. Nothing here imports torch."""

from quant.config.method import MethodConfig
from quant.config.settings import (
    DTYPE_BITS,
    CalibrationConfig,
    DatasetConfig,
    DataSource,
    Dtype,
    EvalConfig,
    Frozen,
    Kernel,
    Kind,
    LayerSelection,
    ModelConfig,
)

__all__ = [
    "DTYPE_BITS",
    "CalibrationConfig",
    "DataSource",
    "DatasetConfig",
    "Dtype",
    "EvalConfig",
    "Frozen",
    "Kernel",
    "Kind",
    "LayerSelection",
    "MethodConfig",
    "ModelConfig",
]
