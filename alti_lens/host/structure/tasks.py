"""The kinds of head that a model may end in: language modelling, classification and others."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TaskHead:
    """What a model's head predicts."""

    # Its outputs are a logit for each token of the vocabulary.
    has_vocabulary: bool = False
    # Its outputs are a logit for each of the labels in the model's config.
    has_classes: bool = False
    # It predicts once for the whole text, and not at each position.
    reads_whole_text: bool = False
    # Its output is a vector that stands for the text.
    embeds: bool = False
    # Its outputs are a start logit and an end logit, which compete over the positions.
    extracts: bool = False

    @property
    def picks_positions(self) -> bool:
        """Tell whether the model itself says which positions its prediction is about."""
        return not (self.has_vocabulary or self.reads_whole_text)


LANGUAGE_MODELLING = TaskHead(has_vocabulary=True)
TEXT_CLASSIFICATION = TaskHead(has_classes=True, reads_whole_text=True)
TOKEN_CLASSIFICATION = TaskHead(has_classes=True)
EXTRACTION = TaskHead(extracts=True)
EMBEDDING = TaskHead(reads_whole_text=True, embeds=True)

_BY_CLASS_NAME = {
    "SequenceClassification": TEXT_CLASSIFICATION,
    "TokenClassification": TOKEN_CLASSIFICATION,
    "QuestionAnswering": EXTRACTION,
}


def task_of(model: object) -> TaskHead:
    """Return the task that a Hugging Face model's class is named for."""
    names = (cls.__name__.partition("For")[2] for cls in type(model).__mro__)
    return next(filter(None, map(_BY_CLASS_NAME.get, names)), LANGUAGE_MODELLING)
