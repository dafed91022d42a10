"""The work of `hushgrad synthesize`, and of `generate` and `evaluate` on its output. These names need no torch."""

from hushgrad._cli.synthesize.options import RUN_FILE, SYNTHETIC, Options
from hushgrad._cli.synthesize.reading import read_cells, read_labelled
