"""The folders that Apple's mlx-lm loads, and the methods that fill them."""

from quant.targets.base import WHOLE_FILE_SETTINGS, ContainerInfo, Runtime
from quant.targets.mlx.architectures import differences

WIDTHS, GROUP_SIZES = (2, 3, 4, 5, 6, 8), (32, 64, 128)
USUAL_BITS, USUAL_GROUP_SIZE = 4, 64

_BOTH = dict(bits=WIDTHS, check="quant.targets.mlx.settings:check_exportable")

MLX_LM = Runtime(
    "mlx",
    "mlx-lm",
    container="mlx",
    command=("mlx_lm.server", "--model"),
    menu="quant.targets.mlx.menu:MlxMenu",
    remarks=differences,
)
MLX = ContainerInfo(
    "mlx",
    "quant.targets.mlx.container:MlxFolder",
    purpose=MLX_LM.title,
    runtimes=(MLX_LM,),
    example=("mlx", "bits: [4, 8]"),
    methods={
        "mlx": dict(
            _BOTH,
            implementation="quant.targets.mlx.method:Mlx",
            settings=WHOLE_FILE_SETTINGS | {"group_size"},
            calibrated=True,
            fit_cost=lambda config: 3,
            random=True,
        ),
        "mlx_convert": dict(
            _BOTH, implementation="quant.targets.mlx.method:MlxConvert", settings=frozenset({"group_size"})
        ),
    },
    origins={"mlx_convert": "The usual row imitates mlx_lm.convert -q, which uses no calibration text."},
)
