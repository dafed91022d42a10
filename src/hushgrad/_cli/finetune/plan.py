"""All that is settled before any step, and how it is shown."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hushgrad._cli.files import Examples
from hushgrad._cli.files.targets import as_number
from hushgrad._cli.finetune import frozen, labels, models, output, pooling
from hushgrad._cli.finetune.settings import HEAD_STEPS, LORA_RANK, HeadStage, Options, Settings, settle
from hushgrad._cli.finetune.tasks import Classification, Encoded, Images, Pooled, Task
from hushgrad._cli.jobs import Choice, Job, Processes, drawn_once, inherited_runs, some
from hushgrad._core.errors import SettingError


@dataclass(frozen=True)
class Plan:
    """The options and the data, with what follows from them."""

    options: Options
    job: Job
    kind: type[Task]
    train: Examples  # less the rows whose labels were not selected
    stage: HeadStage
    settings: Settings
    left_out: Counter[str]  # it has no noise, and is for the console alone

    @classmethod
    def of(
        cls, options: Options, train: Examples, kind: type[Task], model: Any, processes: Processes
    ) -> "Plan":
        """Plan a run of the `model` as it was loaded. All processes call it."""
        units = [row.get("person", place) for place, row in enumerate(train.rows)]
        size, folder = len(set(units)), output.folder_at(options.output)
        _check(options, train, kind, model, size, processes)
        given = labels.given_labels(options, kind)
        held, counts = Counter[str](), None
        if kind.fewest_labels and not given:
            held = labels.held(train, kind)
            counts = labels.votes(train, kind, units, len(held))
            counts = counts if options.is_private else held
        asked = _asked_stage(options, train, model) if issubclass(kind, Pooled) else None
        trained = model.config if models.has_head(model.config, kind.auto_model) else None
        inherited = inherited_runs(options, model.config)
        draw = partial(labels.draw, options, kind, size, given, counts, trained, inherited, asked)
        stored = drawn_once(draw, folder, options, processes.ranks, options.model)
        choice, stage = Choice.restored(stored), stored["head"]
        # Where the options differ from those of a stored run, `identity` shows it.
        if options.head_only or stage:
            stage = asked or stage
        if given and set(given) != set(choice.labels):
            choice = replace(choice, labels=given)
        if not choice.selection:
            choice = replace(choice, size=size)
        left_out = Counter({label: count for label, count in held.items() if label not in choice.labels})
        if issubclass(kind, Classification):
            kept = [at for at, row in enumerate(train.rows) if row["label"] not in left_out]
            train = replace(
                train, rows=[train.rows[at] for at in kept], places=[train.places[at] for at in kept]
            )
        owners = [row["person"] for row in train.rows] if options.person_column else None
        job = Job(options, folder, choice, owners, size)
        return cls(options, job, kind, train, stage, settle(options, choice.size, stage), left_out)

    @property
    def labels(self) -> list[str]:
        return self.job.choice.labels

    @property
    def rank(self) -> int | None:
        return (
            None if self.options.whole_model or self.stage == "only" else self.options.lora_rank or LORA_RANK
        )

    def give_head(self, model: Any, tokenizer: Any) -> None:
        """Give the loaded model the task's outputs, if it has labels."""
        if not self.labels:
            return
        names = self.kind.outputs(self.labels)
        is_trained = models.has_head(model.config, self.kind.auto_model)
        kept = pooling.rows_by_label(model.config, names) if is_trained else {}
        pooling.set_outputs(model, names, self.kind.problem_type, kept)
        if self.kind is not Images:
            model.config.pad_token_id = tokenizer.pad_token_id
            if self.stage and not is_trained:
                pooling.pool(model)

    def trainable(self, model: Any) -> Any:
        """The model, after `give_head`, with just those parameters unfrozen that the steps train."""
        fixed = pooling.pooling_modules(model) if self.stage else []
        if self.rank:
            return models.with_lora(model, self.rank, self.kind.peft_type, fixed)
        models.freeze_for_whole_model(model, fixed)
        return (model.requires_grad_(False) if self.stage == "only" else model).eval()

    def identity(self, max_length: int) -> dict[str, Any]:
        """What a resumed run must share with the stored one. It is published, so none of it is one row's doing."""
        options = self.options
        return {
            **output.model_identity(model_name(options)),
            "model_weights_digest": models.hash_of_files(model_name(options)),
            **self.job.identity(),
            "task": self.train.task,
            "columns": self.train.named_columns,
            "chat_template": self.train.has_chats,
            "pairs": "text_pair" in self.train.columns,
            "labels_given": bool(options.labels),
            "head": self.stage,
            "lora_rank": self.rank,
            "bits": options.bits,
            "max_length": max_length,
            "learn_prompts": options.learn_prompts,
            **vars(self.settings),
        }

    def description(self) -> dict[str, str | None]:
        """The keywords for `Report.describe`."""
        return self.job.description(labels_given=bool(self.options.labels or self.options.range)) | {
            "model": output.model_identity(model_name(self.options))["model"],
            "task": self.kind.title,
        }

    def lines(self, encoded: Encoded, max_length: int) -> dict[str, Any]:
        """The lines of the printed plan that are about the task."""
        options, train, selection = self.options, self.train, self.job.choice.selection
        columns = ", ".join(
            f"{role} from {name!r}" for role, name in train.columns.items() if role != "person"
        )
        if train.task in ("chat", "completion"):
            columns += "; prompts are learnt too" if options.learn_prompts else "; only answers are learnt"
        source = "given" if options.labels else "from the data"
        if selection and selection.label_noise:
            source = f"those whose noised count passes {selection.threshold:.0f}"
        if len(self.labels) > 2 and None not in map(as_number, self.labels):
            source += "; numbers are unordered classes here, unlike in --task regression"
        labels = {"labels": self.labels and f"{some(list(map(repr, self.labels)))} ({source})"}
        if options.range:
            outside = sum(not options.range[0] <= row["label"] <= options.range[1] for row in train.rows)
            labels = {"range": "{:g} to {:g}; ".format(*options.range) + f"{outside:,} rows lie outside it"}
        rest = f"LoRA of rank {self.rank} on every linear layer" if self.rank else "all but the embeddings"
        trains = {
            None: rest,
            "first": f"a head on frozen features, for {HEAD_STEPS} steps on all rows; then {rest}",
            "only": "a head on frozen features, and nothing else",
        }
        rare = some([f"{label!r} ({count:,})" for label, count in self.left_out.most_common()])
        unlearnt = f", and {encoded.unlearnt:,} of them have nothing left to learn" * bool(encoded.unlearnt)
        return {
            "task": f"{self.kind.title}: {columns}",
            "unused columns": some(list(map(repr, train.unused))),
            **labels,
            "left out": rare
            and f"{self.left_out.total():,} rows' labels, too rare to publish (shown only here; see --labels): {rare}",
            "length": self.kind is not Images
            and f"{encoded.truncated:,} of {len(train.rows):,} rows were truncated to {max_length} tokens{unlearnt}",
            "trains": trains[self.stage],
        }


def model_name(options: Options) -> str:
    """An adapter names its base, which must then be found from any folder."""
    return os.path.abspath(options.model) if os.path.isdir(options.model) else options.model


def _asked_stage(options: Options, train: Examples, model: Any) -> HeadStage:
    """What the options, the model or the file's form decide about the head, if anything."""
    if options.asked_stage or not _is_adaptable(model):
        return options.asked_stage or "only"
    # A frozen encoder's features say little of how two texts relate.
    return "first" if "text_pair" in train.columns else None


def _is_adaptable(model: Any) -> bool:
    return bool(models.lora_targets(model, pooling.pooling_modules(model)))


def _check(
    options: Options, train: Examples, kind: type[Task], model: Any, size: int, processes: Processes
) -> None:
    """Refuse options that do not fit the task or the model."""
    is_quantised, is_pooled = bool(frozen.quantised_layers(model)), issubclass(kind, Pooled)
    refusals = {
        f"--learn-prompts is for a causal model's chats and completions, not for {kind.title}. Leave it out.": (
            options.learn_prompts
            and (train.task not in ("chat", "completion") or model.config.is_encoder_decoder)
        ),
        f"--head-only is for one prediction a row, not for {kind.title}. Leave it out.": (
            options.head_only and not is_pooled
        ),
        f"--batch-size is {options.batch_size}, but N is {size}. Give at most {size}.": (
            (options.batch_size or 0) > size
        ),
        "A quantised model's own weights cannot be trained. Leave out --whole-model, to train adapters.": (
            is_quantised and options.whole_model
        ),
        "A quantised model cannot be split over processes. Give --layout ddp.": (
            is_quantised and processes.layout == "fsdp"
        ),
        f"--model {options.model} has no linear layers to adapt. Give --head-only, or --whole-model.": (
            is_pooled and options.asked_stage == "first" and not (options.whole_model or _is_adaptable(model))
        ),
    }
    for message, applies in refusals.items():
        if applies:
            raise SettingError(message)
