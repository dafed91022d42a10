"""The work of `hushgrad finetune` and `hushgrad generate`, built on `PrivateTrainer`."""

from hushgrad._cli.finetune.encoding import Encoder
from hushgrad._cli.finetune.run import finetune
from hushgrad._cli.finetune.sampling import Sampling, generate
from hushgrad._cli.finetune.settings import Options
