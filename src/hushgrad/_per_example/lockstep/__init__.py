"""The user's loss on a batch of one, for many examples at once, under one level of `vmap`.

The user's code is never shown two examples, so it cannot mix them. `level` is the `vmap` level, and `stack` the
examples that enter it. `tracking` takes each use of a parameter to its rule, on the plain tensor underneath. `shims`
run ordinary code that `vmap` alone would refuse; a gap in them is an error, and never a wrong result. `passes` runs
one pass, and `state` and `checks` cover what construction does not.
"""
