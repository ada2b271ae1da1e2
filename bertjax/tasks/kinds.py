"""The kinds of labelled task."""

from bertjax.errors import UserError
from bertjax.tasks.choice import Choice
from bertjax.tasks.classify import Classify, Multilabel, Regress
from bertjax.tasks.labelled import LabelledTask, Setting, TaskClass
from bertjax.tasks.lm import LanguageModel
from bertjax.tasks.span import Span
from bertjax.tasks.tag import Tag

KINDS: dict[str, TaskClass] = {
    "classify": Classify,
    "multilabel": Multilabel,
    "regress": Regress,
    "tag": Tag,
    "span": Span,
    "choice": Choice,
    "lm": LanguageModel,
}


def make_task(setting: Setting, own: TaskClass | None = None) -> LabelledTask:
    if own is None and (name := setting.spec.own_task):
        raise UserError(
            f"This model was fine-tuned on a task of your own. From Python, give task={name}."
        )
    return (own or KINDS[setting.spec.kind])(setting)
