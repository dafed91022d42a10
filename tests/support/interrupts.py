"""A run that is interrupted at random moments, held against one that is not."""

import collections
import gc
import signal
import threading
import time

import torch
from support.layouts import weights_of
from support.oracle import assert_close


def traces_in(model):
    """All that a pass changes for its own length."""
    return {
        "parameters": [
            (
                type(parameter),
                list(vars(parameter)),
                bool(parameter._backward_hooks),
                bool(parameter._post_accumulate_grad_hooks),
            )
            for parameter in model.parameters()
        ],
        "hooks": [(len(module._forward_hooks), len(module._forward_pre_hooks)) for module in model.modules()],
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "switches": (torch.is_grad_enabled(), gc.isenabled(), torch.backends.fp32_precision),
        "generator": torch.get_rng_state().tolist(),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    }


def run_interrupted(start, interrupts, folder, rng):
    """`start()` gives a model and its seeded trainer. Returns where the interrupts came.

    Each is a Ctrl-C, or a SIGTERM whose handler saves and exits, after which a new trainer resumes.
    """
    places, (model, trainer) = collections.Counter(), start()
    trainer.save(folder)
    trainer.step()
    began = time.monotonic()
    trainer.step()
    seconds = time.monotonic() - began

    def save_and_exit(*_):
        trainer.save(folder)
        raise SystemExit

    def send(number, armed):
        armed.wait()
        time.sleep(rng.uniform(0, 2 * seconds))
        places[doing] += 1
        signal.pthread_kill(threading.main_thread().ident, number)

    previous = (
        signal.signal(signal.SIGINT, signal.default_int_handler),
        signal.signal(signal.SIGTERM, save_and_exit),
    )
    try:
        for _ in range(interrupts):
            before, armed, doing = traces_in(model), threading.Event(), "stepping"
            number = signal.SIGTERM if rng.random() < 0.2 else signal.SIGINT
            (sender := threading.Thread(target=send, args=(number, armed))).start()
            try:
                armed.set()
                while True:
                    doing = "saving" if rng.random() < 0.1 else "stepping"
                    trainer.save(folder) if doing == "saving" else trainer.step()
            except (KeyboardInterrupt, SystemExit):
                sender.join()
            assert traces_in(model) == before
            assert len(list(folder.iterdir())) == 2
            if number == signal.SIGTERM:
                steps, (model, trainer) = trainer.steps_taken, start()
                trainer.load(folder)
                assert trainer.steps_taken == steps
    finally:
        signal.signal(signal.SIGINT, previous[0])
        signal.signal(signal.SIGTERM, previous[1])
    twin, unbroken = start()
    while unbroken.steps_taken < trainer.steps_taken:
        unbroken.step()
    assert_close(weights_of(model), weights_of(twin), 0)
    assert (trainer.epsilon(), trainer.max_norm) == (unbroken.epsilon(), unbroken.max_norm)
    return places
