"""The settings that a result was made under."""

from dataclasses import dataclass, field

from ..equations.rollout import Rollout


@dataclass(frozen=True)
class Info:
    """Everything that affects a result's numbers, apart from the input."""

    model: str
    revision: str | None
    kind: str  # decoder, encoder or encoder-decoder
    host: str
    dtype: str
    weight_processing: tuple[str, ...]
    # Whether the first token is a BOS or [CLS]. In a circuit or comparison, a span may cover it.
    bos: bool
    measure: str
    invariant: bool
    hooks: tuple[str, ...]  # where the user had hooks during the run
    version: str
    weights: str | None = None  # a hash of a few weights, to tell apart models of one name
    # Whether the papers' conventions were followed. That holds for all files from before format 3.
    paper: bool = True
    # How layers are chained. Files from before format 4 have the plain product.
    rollout: Rollout = field(default_factory=Rollout)
    bos_token: str | None = None  # The BOS or [CLS] that the model's input began with.
    derived: tuple[str, ...] = ()  # operations applied since: merge, without_bos, mean, difference
