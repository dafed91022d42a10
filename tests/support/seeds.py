"""Property tests that loop over their seeds."""

import pytest


def for_seeds(quick, more):
    """Make one test of `check(seed)` over the `quick` seeds, and a heavy one over `more`."""

    def decorate(check):
        @pytest.mark.parametrize(
            "seeds", [pytest.param(quick, id="quick"), pytest.param(more, id="more", marks=pytest.mark.heavy)]
        )
        def test(seeds):
            for seed in seeds:
                try:
                    check(seed)
                except Exception as error:
                    error.add_note(f"with seed {seed}")
                    raise

        return test

    return decorate
