"""`torch.compile` as the tests use it."""

import torch


def compiled(function, **options):
    """The function, compiled whole, and a list of its graphs that grows."""
    graphs = []

    def backend(graph, inputs):
        runnable = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        graphs.append(graph)  # Only now, since the line above may raise to start the trace again.
        return runnable

    return torch.compile(function, backend=backend, fullgraph=True, **options), graphs
