"""A second way to make the same records: the pass as one compiled graph.

`capture` has Dynamo turn the user's loss into a graph, whose guards notice any Python value that changes. `tracing`
runs that graph forward and backward through the ordinary rules, which gives a graph of operators that ends in the
records. `graph` proves that one and runs it.
"""
