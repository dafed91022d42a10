"""The work of `hushgrad finetune`, and of the commands that use its models: `evaluate`, `predict` and `generate`."""

from hushgrad._cli.finetune.run import finetune
from hushgrad._cli.finetune.sampling import Sampling, generate
from hushgrad._cli.finetune.scoring import Scoring, evaluate, predict
from hushgrad._cli.finetune.settings import Options
