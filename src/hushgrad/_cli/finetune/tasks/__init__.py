"""The tasks. Each is a `Task` in a file of its own, with a row in `_TASKS` here and one in `files.TASKS`."""

from typing import Any

import transformers

from hushgrad._cli.finetune.tasks.classification import Classification
from hushgrad._cli.finetune.tasks.entities import Entities
from hushgrad._cli.finetune.tasks.images import Images
from hushgrad._cli.finetune.tasks.language import Chat, Completion, LanguageModel
from hushgrad._cli.finetune.tasks.multilabel import MultiLabel
from hushgrad._cli.finetune.tasks.pooled import Pooled
from hushgrad._cli.finetune.tasks.preference import Preference
from hushgrad._cli.finetune.tasks.regression import Regression
from hushgrad._cli.finetune.tasks.seq2seq import Seq2Seq, Summarization
from hushgrad._cli.finetune.tasks.task import Encoded, Infer, Item, Task
from hushgrad._core.errors import SettingError

_TASKS: dict[str, type[Task]] = {
    "preference": Preference,
    "chat": Chat,
    "completion": Completion,
    "entities": Entities,
    "classification": Classification,
    "multilabel": MultiLabel,
    "regression": Regression,
    "images": Images,
    "summarization": Summarization,
    "text": LanguageModel,
}
_FAMILIES = {
    LanguageModel.auto_model: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    Seq2Seq.auto_model: transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    Pooled.auto_model: transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    Entities.auto_model: transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    Images.auto_model: transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
}


def task_for(name: str, config: Any) -> type[Task]:
    """The task that a file of the form `name` makes for a model with this `config`."""
    kind, model = _TASKS[name], f"--model {config.name_or_path}"
    if config.is_encoder_decoder and kind is Completion:
        return Seq2Seq
    if config.is_encoder_decoder and issubclass(kind, LanguageModel):
        raise SettingError(
            f"{model} is an encoder-decoder, which turns one text into another, and the data is for {kind.title}. "
            "Give a file with a text and a summary, or a prompt and a completion; or a causal language model."
        )
    if kind is Summarization and not config.is_encoder_decoder:
        raise SettingError(
            f"The data has summaries, and {model} is not an encoder-decoder such as T5 or BART. Give one; or, for a "
            "causal language model, name the two columns with --prompt-column and --completion-column, or give "
            "--task text to learn the texts alone."
        )
    if type(config) not in _FAMILIES[kind.auto_model]:
        raise SettingError(
            f"{model} is of the family {config.model_type}, which has no form for {kind.title}. Give another model, "
            "or check --task."
        )
    return kind


def tasks_of(config: Any) -> tuple[str, ...]:
    """The tasks that a model may have been trained for, by its head."""
    heads = " ".join(config.architectures or ())
    if "ForSequenceClassification" in heads:
        if config.problem_type == MultiLabel.problem_type:
            return ("multilabel",)
        return ("regression",) if config.num_labels == 1 else ("classification",)
    if "ForTokenClassification" in heads or "ForImageClassification" in heads:
        return ("entities",) if "ForTokenClassification" in heads else ("images",)
    return ("summarization", "completion") if config.is_encoder_decoder else tuple(_TASKS)
