"""What the user asks of `hushgrad synthesize`, and the names of what it writes."""

from dataclasses import dataclass
from pathlib import Path

from hushgrad._cli.job_options import JobOptions
from hushgrad._core.errors import SettingError

RUN_FILE, SYNTHETIC = "synthesize.json", "synthetic.csv"


@dataclass(frozen=True)
class Options(JobOptions):
    """The command's options, which its `--help` explains."""

    rows: int | None
    model: str | None
    text_column: str | None
    label_column: str | None
    labels: list[str] | None
    max_length: int | None
    columns: list[str] | None
    schema: Path | None
    epochs: float | None
    batch_size: int | None
    learning_rate: float | None
    precision: str | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model and (self.columns or self.schema):
            raise SettingError(
                "--columns and --schema are for a table, and --model for labelled text. Leave one out."
            )
        if not self.model and (
            self.text_column or self.label_column or self.labels or self.max_length or self.precision
        ):
            raise SettingError(
                "--text-column, --label-column, --labels, --max-length and --precision are for labelled text, which "
                "needs a language model. Add --model, or leave them out."
            )
