"""What the commands that spend ε share: the output folder, the noised size, checkpoints, resuming and the report."""

from hushgrad._cli.jobs.choice import Choice, drawn_once, inherited_runs, keys_for, whole_noise
from hushgrad._cli.jobs.folder import Folder
from hushgrad._cli.jobs.job import Job, plan_text, some
from hushgrad._cli.jobs.processes import Processes, blocks_of, has_bf16, joined, local_device, reshard
from hushgrad._cli.jobs.trainer import JobTrainer, rate_factor, spent
