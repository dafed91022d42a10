"""What the user asks of `hushgrad synthesize`, and the names of what it writes."""

from dataclasses import dataclass
from pathlib import Path

from hushgrad._cli.job_options import JobOptions

RUN_FILE, SYNTHETIC = "synthesize.json", "synthetic.csv"


@dataclass(frozen=True)
class Options(JobOptions):
    """The command's options, which its `--help` explains."""

    rows: int | None
    columns: list[str] | None
    schema: Path | None
    epochs: float | None
    batch_size: int | None
    learning_rate: float | None
