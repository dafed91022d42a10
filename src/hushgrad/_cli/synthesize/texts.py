"""`hushgrad synthesize` for labelled text: `finetune`'s run, with each text as the completion of its label."""

import math
from collections import Counter
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, cast

from hushgrad._cli import finetune
from hushgrad._cli.files import Examples, InputError
from hushgrad._cli.finetune import labels, models, trial
from hushgrad._cli.finetune.chats import encode_prompt
from hushgrad._cli.finetune.plan import Plan, model_name
from hushgrad._cli.finetune.run import ModelRun, Setup
from hushgrad._cli.finetune.settings import settle
from hushgrad._cli.finetune.tasks import Classification, Encoded, Task
from hushgrad._cli.jobs import Choice, Job, Processes, drawn_once, inherited_runs, joined, some, whole_noise
from hushgrad._cli.synthesize import output, token_counts
from hushgrad._cli.synthesize.options import Options
from hushgrad._cli.synthesize.text_sampler import prompts_for, text_rows, try_drawing
from hushgrad._core.errors import SettingError
from hushgrad._privacy.mechanisms import EarlierRun, Histograms, Keys, one_row_each

_TASK = "synthetic labelled text"
_COUNT_SHARE = 0.4  # of σ⁻²
_LABEL_SHARE = 0.04  # of that; the tokens get the rest
_LARGEST_BATCH = 64


def synthesize_texts(options: Options, examples: Examples) -> bool:
    """Tune the language model, and draw texts from it. Return False if SIGTERM has stopped the run early."""
    tuning: Any = {field.name: getattr(options, field.name, None) for field in fields(finetune.Options)}
    tuning |= dict.fromkeys(("learn_prompts", "head_only", "whole_model", "recompute"), False)
    with joined(options.layout) as processes:
        completions = replace(examples, task="completion")
        setup = Setup(
            finetune.Options(**tuning), completions, None, processes, partial(TextPlan.made, options.rows)
        )
        run = ModelRun(setup)
        # The token counts are too many for the model card, which lists the identity.
        stored: dict[str, Any] = setup.identity | {
            "token_counts": cast(TextPlan, setup.plan).drawn["token_counts"]
        }
        if not run.carry_out(stored, run.shown()):
            return False
        if processes.ranks.rank == 0 and not options.dry_run:
            # A text's cache takes far less memory than its activations did in a step.
            report, batch_size = run.final_report(), min(4 * setup.micro_batch_size, _LARGEST_BATCH)
            del run, setup  # to make room for the model that samples
            output.finish(
                options,
                report,
                list(stored["columns"].values()),
                partial(text_rows, options.output, stored, stored["rows"], batch_size=batch_size),
            )
    return True


@dataclass(frozen=True)
class TextPlan(Plan):
    """A plan for completions, whose prompts are the labels."""

    drawn: dict[str, Any]  # by `_draw`
    rows: int

    @classmethod
    def made(
        cls,
        count: int | None,
        options: finetune.Options,
        train: Examples,
        kind: type[Task],
        model: Any,
        processes: Processes,
    ) -> "TextPlan":
        if model.config.is_encoder_decoder:
            raise SettingError(
                f"--model {options.model} is an encoder-decoder. Give a causal language model."
            )
        tokenizer, folder = (
            models.load_tokenizer(model_name(options), True),
            output.open_folder(options.output),
        )
        max_length, given = (
            models.longest(model, tokenizer, options.max_length),
            _given_labels(options, train),
        )
        with trial.blaming(options.model):
            try_drawing(model, tokenizer)
        rows = [(row["label"], f" {row['text']}") for row in train.rows]
        people = [row["person"] for row in train.rows] if options.person_column else None
        units = one_row_each(rows, people)
        folder.check({"task": "labelled text"})
        inherited = inherited_runs(options, model.config)
        draw = partial(_draw, options, given, units, tokenizer, max_length, inherited)
        drawn = drawn_once(draw, folder, options, processes.ranks, options.model)
        prompts, choice = prompts_for(drawn["label_counts"]), Choice.restored(drawn)
        if given and set(given) != set(prompts):
            raise SettingError(
                f"--output {options.output} holds a run with other labels: {some(list(map(repr, prompts)))}. To "
                "resume it, give the same command as before; for a new run, give another folder."
            )
        _require_room(tokenizer, prompts, max_length)
        kept = [at for at, (label, _) in enumerate(rows) if label in prompts]
        pairs = [{"prompt": prompts[label], "completion": text} for label, text in rows if label in prompts]
        train = replace(train, rows=pairs, places=[train.places[at] for at in kept])
        job = Job(options, folder, choice, people and [people[at] for at in kept], len(units))
        settings, left_out = (
            settle(options, choice.size, None),
            Counter(label for label, _ in rows if label not in prompts),
        )
        return cls(options, job, kind, train, None, settings, left_out, drawn, count or choice.size)

    def identity(self, max_length: int) -> dict[str, Any]:
        added = {"task": "labelled text", "columns": self.train.columns, "rows": self.rows}
        return (
            super().identity(max_length)
            | added
            | {key: self.drawn[key] for key in ("label_counts", "token_noise")}
        )

    def description(self) -> dict[str, str | None]:
        return super().description() | {"task": _TASK}

    def lines(self, encoded: Encoded, max_length: int) -> dict[str, Any]:
        columns = ", ".join(f"{role} from {name!r}" for role, name in self.train.columns.items())
        counts = some([f"{label!r} ({count:,})" for label, count in self.drawn["label_counts"].items()])
        tokens = set().union(*self.drawn["token_counts"].values())
        return super().lines(encoded, max_length) | {
            "task": f"{_TASK}, {self.rows:,} rows: {columns}",
            "labels": f"with their noised counts: {counts}",
            "guidance": f"by the noised counts of {len(tokens):,} common tokens",
        }


def _given_labels(options: finetune.Options, train: Examples) -> list[str]:
    given = labels.given_labels(options, Classification)
    for place, row in zip(train.places, train.rows, strict=True) if given else ():
        if row["label"] not in given:
            raise InputError(
                f"{train.path}: {place} has the label {row['label']!r}. Mend it, or check --labels."
            )
    return given


def _require_room(tokenizer: Any, prompts: dict[str, str], max_length: int) -> None:
    for label, prompt in prompts.items():
        if (length := len(encode_prompt(tokenizer, prompt))) >= max_length:
            raise SettingError(
                f"The prompt for the label {label!r:.60} has {length:,} tokens, which leaves none of {max_length:,} "
                "for its texts. Give a larger --max-length, or shorten the label."
            )


def _draw(
    options: finetune.Options,
    given: list[str],
    units: list[tuple[str, str]],
    tokenizer: Any,
    max_length: int,
    inherited: list[EarlierRun],
    keys: Keys | None,
) -> dict[str, Any]:
    """Release the size, the labels, and the counts of labels and of tokens. A unit gives one label and one text."""
    votes = Counter(label for label, _ in units)
    choice = Choice.drawn(options, len(units), given, None if given else votes, keys, inherited=inherited)
    noise = 0.0
    if choice.selection:
        noise = whole_noise(options, choice.size, inherited, selects=not given) / math.sqrt(_COUNT_SHARE)
        choice = replace(choice, selection=replace(choice.selection, head_noise=noise))
    budget = Histograms(noise, 0.0, keys, number=1)  # number 0 is that of the noise which selected the labels
    counts = budget.counts([votes[label] for label in choice.labels], _LABEL_SHARE)
    return replace(choice, labels=[]).stored() | {
        "label_counts": {label: max(count, 1) for label, count in zip(choice.labels, counts, strict=True)},
        **token_counts.release(tokenizer, choice.labels, units, max_length, budget),
    }
