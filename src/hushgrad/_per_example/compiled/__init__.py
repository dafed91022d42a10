"""A second way to make the same terms: the pass as one compiled graph.

`capture` has Dynamo turn the user's loss on a batch of one into a graph, whose guards notice any Python value that
changes. `tracing` runs that graph in lockstep, forward and backward through the ordinary rules. That gives a graph of
operators that ends in the terms, and that keeps the examples apart because its source did.
"""
