"""The private step, the trainer that drives it, the plain update, and saving and loading."""

from hushgrad._training.clipped_sum import ClippedSum
from hushgrad._training.hashing import hash_of_model
from hushgrad._training.memory import step_bytes
from hushgrad._training.provenance import Provenance, plan_after
from hushgrad._training.results import Diagnostics, StepResult
from hushgrad._training.signals import deferred_signals
from hushgrad._training.startup import check_start
from hushgrad._training.step import Step
from hushgrad._training.trainer import PrivateTrainer
from hushgrad._training.update import PlainUpdate, check_optimizer
