"""The arithmetic of a step, for each kind of device: Numba on the CPU, Triton on CUDA, plain torch elsewhere.

`products` defines the norms and weighted sums of per-example gradients. For Gaussian noise and Adam, `formulas`
holds the arithmetic, and `noise` and `adam` turn tensors into `tasks`. `dispatch` chooses the backend. A tuned
kernel runs only once it has passed its `self_check`, and `guard` falls back to plain torch if one does not. Numba
and Triton are imported when their first kernel is needed.
"""

from hushgrad._kernels.adam import AdamBatch
from hushgrad._kernels.choice import products_for
from hushgrad._kernels.dispatch import kernels_for
from hushgrad._kernels.formulas import Coefficients
from hushgrad._kernels.noise import add_noise, random_words, row_noise
from hushgrad._kernels.products.plain import TorchProducts, row_squares
from hushgrad._kernels.products.windows import Geometry, Windows
from hushgrad._kernels.tasks import Noise
