"""Work that every backend must do alike."""

import torch
from support.triton_backend import new_kernels

from hushgrad._kernels import AdamBatch, Coefficients, Noise, add_noise, row_noise

KEY = bytes(range(32))
# Under (KEY, step 3, stream 5), this element's radius word is coarse, so it takes the tail's path.
COARSE_ELEMENT = 295_556_854
F32, F64, BF16, F16 = torch.float32, torch.float64, torch.bfloat16, torch.float16
ADAMW = Coefficients(0.0, 1e-3, 0.9, 0.1, 0.99, 0.01, 0.05, 1e-8, 0.0, 0.0)
CORRECTED_ADAM = Coefficients(0.1, 0.0, 0.8, 0.2, 0.9, 0.1, 0.05, 1e-6, 0.3, 0.003)
# (parameter, moments, master copy, draws of noise)
KINDS = [
    (F32, F32, False, 0),
    (F32, F32, False, 1),
    (F64, F64, False, 1),
    (BF16, BF16, False, 0),
    (BF16, F32, True, 1),
    (F16, F32, True, 0),
    (F32, F32, False, 2),
]


def noise(offset, std=0.7, step=3, decay=0.0):
    return Noise(KEY, step, 5, offset, std, 3.0, decay=decay)


def results(device="cpu", kinds=KINDS):
    generator = torch.Generator().manual_seed(0)

    def random(*shape, dtype=F32):
        return torch.randn(shape, generator=generator).to(device, dtype)

    found = {}
    sums = [random(2100), random(5), random(40), random(70, dtype=F64), random(9), random(2100)]
    add_noise(
        sums,
        [noise(7), noise(2**36 - 2), noise(COARSE_ELEMENT - 9), noise(2**64 - 70), noise(0, 0.0), noise(16)],
    )
    found["add_noise"] = sums
    # In the second, it is the draw of the step before that takes the tail's path.
    found["correlated"] = sums = [random(2100), random(40), random(70, dtype=F64)]
    add_noise(sums, [noise(offset, step=4, decay=0.9) for offset in (16, COARSE_ELEMENT - 9, 7)])
    rows = torch.tensor([9, 0, 2**35, 9, COARSE_ELEMENT // 32], device=device)
    found["row_noise"] = [row_noise(KEY, 3, 5, rows, width) for width in (32, 7)]

    for dtype, state, master, draws in kinds:
        batch, tensors, noisy = AdamBatch(), [], draws > 0
        # The last has a whole chunk, of both the parameter and its noise, at aligned addresses.
        shapes = [
            ((300, 7), ADAMW, noisy, 21),
            ((11, 3), CORRECTED_ADAM, False, 21),
            ((300, 7), ADAMW, False, 32),
        ]
        for shape, coefficients, sparse, offset in shapes:
            exact = random(*shape)
            held = [exact.to(dtype, copy=True), random(*shape, dtype=state), random(*shape, dtype=state) ** 2]
            held[0][1] = 2.0  # as if set from outside
            held += [exact] if master else []
            grad = random(*shape, dtype=torch.promote_types(dtype, F32) if noisy else dtype)
            grad[2, :2] = torch.tensor([torch.nan, torch.inf])
            if sparse:
                grad[3:290] = 0
                grad = grad.to_sparse(1)
            batch.add(
                held, grad, 1 / 3, noise(offset, decay=0.9 * (draws > 1)) if noisy else None, coefficients
            )
            tensors += held
        batch.run()
        found[f"adam {dtype} {state} {master=} {draws=}"] = tensors
    return found


def results_on(backend, kinds=KINDS):
    with new_kernels(backend):
        return results(kinds=kinds)
