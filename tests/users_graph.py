"""The user's own capture, made so that one which fails does not spoil the later tests."""

from contextlib import contextmanager

import torch

from metaopt.engines.graphs.capture import recover_from_failed_capture

_failed = []  # the allocator may still point to them


@contextmanager
def capturing():
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    capture, stream = torch.cuda.graph(graph, pool), torch.cuda.current_stream()
    capture.__enter__()
    try:
        yield graph
    finally:
        try:
            capture.__exit__(None, None, None)
        except RuntimeError:
            _failed.append(graph)
            recover_from_failed_capture(pool)
            torch.cuda.set_stream(stream)
            raise
