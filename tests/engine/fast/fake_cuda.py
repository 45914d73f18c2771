"""A CUDA graph for the CPU: it replays recorded operators, and so freezes Python state too."""

import random
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fgreg_plugin.engine.fast import cuda_graph, step


class FakeGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls, self._has_just_run = [], True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.namespace == 'aten' and not operator.is_view:
            # Aliases keep the memory that was captured, even if a parameter's `.data` is replaced.
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self._calls.append((operator, *call))
        return result

    @torch.no_grad()
    def replay(self):
        if self._has_just_run:  # unlike a real capture, recording executes the step
            self._has_just_run = False
            return
        for operator, args, kwargs, outputs in self._calls:
            for output, value in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs))):
                if isinstance(output, torch.Tensor):
                    output.copy_(value)


def capture_fake_graph(run_step):
    with FakeGraph() as graph:
        return graph, run_step()


@contextmanager
def use_fake_graphs(monkeypatch):
    event = SimpleNamespace(synchronize=lambda: None)
    with monkeypatch.context() as patch:
        patch.setattr(step, 'GRAPH_DEVICE', 'cpu')
        patch.setattr(cuda_graph, '_capture_graph', capture_fake_graph)
        # torch's CPU generator acts as the device's here.
        patch.setattr(cuda_graph, '_get_host_rng_state', random.getstate)
        for name, result in dict(
            get_sync_debug_mode=0,
            set_sync_debug_mode=None,
            mem_get_info=(2**30, 2**30),
            current_stream=SimpleNamespace(record_event=lambda: event),
        ).items():
            patch.setattr(torch.cuda, name, lambda *_, result=result: result)
        yield
