"""A model that is pinned to its content. Imports no torch."""

from quant.config.settings import Dtype, Frozen, Kind, ModelConfig


class ModelShape(Frozen):
    """The sizes that config.json gives. They serve estimates of memory and disk, and never an id."""

    blocks: int
    hidden: int
    intermediate: int
    """The width of a block's MLP, or of each of its experts."""
    experts: int = 1
    vocabulary: int = 0


class ResolvedModel(ModelConfig):
    """A model pinned to its content. For a Hub model `revision` is the commit."""

    fingerprint: str
    kind: Kind
    max_positions: int | None = None
    parameters: int | None = None
    """How many numbers the checkpoint holds, where that is known without loading it."""
    checkpoint_dtype: Dtype | None = None
    """The one floating-point type of the checkpoint, where it has only one."""
    config_dtype: Dtype | None = None
    """The type that config.json names. Unlike `checkpoint_dtype`, it is the same before a download."""
    gguf_fingerprint: str | None = None
    """A hash of its `gguf_template`, or the Hub's commit. It is part of the id of a trial that makes a GGUF file."""
    shape: ModelShape | None = None
    chat_template: str | None = None
    """A hash of its chat templates. It is part of the id of a trial on chats, and of no other."""
    card: str | None = None
    """A hash of its name and its card's facts, which a GGUF file holds. Rows of results formats 1 and 2 have none."""
    base: "ResolvedModel | None" = None
    """For a PEFT adapter, the model that it is merged into. The fingerprint then covers both."""

    @property
    def unfingerprinted(self) -> tuple[str | None, str | None]:
        """What a file that holds the whole model has inside, beyond what the fingerprint covers."""
        return self.chat_template, self.card
