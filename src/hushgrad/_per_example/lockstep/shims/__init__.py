"""What lets ordinary code run in lockstep. `installed` puts it in force for one pass, on the pass's own thread."""

from hushgrad._per_example.lockstep.shims import functions, layers, operators, stacked, tensors
from hushgrad._per_example.lockstep.shims.patches import exclusive, installed
from hushgrad._per_example.lockstep.shims.rewriting import Rewriting
