"""A plain transformers checkpoint of the restored weights."""

from quant.targets.base import ContainerInfo

PLAIN = ContainerInfo("hf", "quant.targets.plain.container:Plain", "plain transformers")
