"""The work of `hushgrad finetune` and `hushgrad generate`: a front on `PrivateTrainer`."""

from hushgrad._cli.finetune.encoding import IGNORE, Encoder, render
from hushgrad._cli.finetune.run import finetune
from hushgrad._cli.finetune.sampling import Sampling, generate
from hushgrad._cli.finetune.settings import Options
