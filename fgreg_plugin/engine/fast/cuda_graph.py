"""Replays the training step as one CUDA graph, for as long as that equals running its Python code.

A graph records kernels and addresses, and freezes every Python value that chose them. So the step
is captured only after `probe_step` has seen it run library code alone, with no host randomness and
no synchronization; and it is replayed only while a `StateSnapshot` finds nothing changed.
"""

import gc
import logging
import pickle
import random
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from operator import attrgetter
from types import ModuleType
from typing import Any

import numpy as np
import torch
from mmengine.logging import print_log
from torch import Tensor, nn

from ...errors import get_first_line

Outputs = dict[str, Tensor]

# Their training code reads no Python state but the attributes of the model and the optimizer.
TRUSTED_PACKAGES = sys.stdlib_module_names | {
    *('fgreg_plugin', 'torch', 'torchvision', 'timm', 'mmengine', 'mmcv', 'mmpretrain'),
    *('einops', 'numpy', 'packaging', 'typing_extensions'),
}
UNTRUSTED_MODULES = (
    'mmengine.logging.message_hub',  # through which a module can read the current step
    'torch.utils.checkpoint',  # rewinds the random generator on the host
    'fgreg_plugin.engine.adversarial',  # copies the model, and takes eps as a Python number
)
# Entries of the optimizer wrapper that change in every step, and that no graph depends on.
VOLATILE_KEYS = frozenset(
    ('lr', '_inner_count', '_global_step', '_per_optimizer_states', 'message_hub')
)
WARMUP_STEPS = 2  # in which cuDNN selects its algorithms and the optimizer allocates its state
MIN_USEFUL_REPLAYS = 20  # fewer do not repay a capture
MAX_QUEUED_STEPS = 3  # bounds the pinned memory in use, and keeps the logged step time accurate
_get_autograd_state = attrgetter('requires_grad', '_backward_hooks', '_post_accumulate_grad_hooks')


class StateSnapshot:
    """Records the id of each object and the address of each tensor that `root` refers to."""

    def __init__(self, root: Any, ignored_keys: Collection[str] = ()) -> None:
        self.tensors: list[Tensor] = []
        self._containers: list[Collection] = []  # live views, which follow changes in place
        self._empty_containers: list[Collection] = []  # most of them: each module's hook dicts
        self._filtered_dicts: list[dict] = []
        self._ignored_keys = frozenset(ignored_keys)
        self._objects: dict[int, Any] = {}  # kept alive, so that no id is reused
        pending = [root]
        while pending:
            if id(value := pending.pop()) not in self._objects:
                self._objects[id(value)] = value
                pending += self._watch_object(value)
        self._parameters = [tensor for tensor in self.tensors if isinstance(tensor, nn.Parameter)]
        self._fingerprint = self._compute_fingerprint()

    def _watch_object(self, value: Any) -> Collection:
        """Register `value`, and return the objects that it refers to."""
        if isinstance(value, Tensor):
            self.tensors += [value] if value.layout == torch.strided else []
        elif isinstance(value, dict) and not self._ignored_keys.isdisjoint(value):
            self._filtered_dicts.append(value)
            return [item for key, item in value.items() if key not in self._ignored_keys]
        elif isinstance(value, tuple):
            return value
        elif isinstance(value, dict | list | set) and not value:
            self._empty_containers.append(value)
        elif isinstance(value, dict | list | set):
            self._containers.append(dict.values(value) if isinstance(value, dict) else value)
            return self._containers[-1]
        elif hasattr(value, '__dict__') and not isinstance(value, type | ModuleType):
            return [vars(value)]
        return ()

    def _compute_fingerprint(self) -> list[list]:
        ignored, dicts = self._ignored_keys, self._filtered_dicts
        return [
            list(map(id, chain.from_iterable(self._containers))),
            [id(item) for entries in dicts for key, item in entries.items() if key not in ignored],
            list(map(Tensor.data_ptr, self.tensors)),
            [p.grad is None or p.grad.data_ptr() for p in self._parameters],
            list(map(_get_autograd_state, self._parameters)),
        ]

    def has_changed(self) -> bool:
        return any(self._empty_containers) or self._compute_fingerprint() != self._fingerprint


@contextmanager
def _record_executed_modules() -> Iterator[set[str]]:
    """Collect the names of the Python modules that run in this thread or in autograd's."""
    names: set[str] = set()
    monitoring, event = sys.monitoring, sys.monitoring.events.PY_START
    other_threads = {
        thread.ident
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
        and not isinstance(thread, threading._DummyThread)  # a native thread, such as autograd's
    }

    def record_module(*_: Any) -> None:
        if threading.get_ident() not in other_threads:
            names.add(str(sys._getframe(1).f_globals.get('__name__')))

    with ExitStack() as stack:
        if gc.isenabled():  # a collection would run unrelated finalizers
            gc.disable()
            stack.callback(gc.enable)
        tool_id = next(index for index in range(4, -1, -1) if not monitoring.get_tool(index))
        monitoring.use_tool_id(tool_id, 'fgreg')
        stack.callback(monitoring.free_tool_id, tool_id)
        monitoring.register_callback(tool_id, event, record_module)
        monitoring.set_events(tool_id, event)
        stack.callback(monitoring.set_events, tool_id, 0)
        yield names


def _is_trusted(module_name: str) -> bool:
    is_library = module_name.partition('.')[0] in TRUSTED_PACKAGES
    is_generated = module_name.startswith('namedtuple_')
    return (is_library or is_generated) and not module_name.startswith(UNTRUSTED_MODULES)


def _get_host_rng_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))


def probe_step(run_step: Callable[[], Outputs], trust_code: bool) -> tuple[Outputs, str | None]:
    """Run one eager step. Return its outputs, and any reason why a graph must not replace it."""
    rng_state, sync_debug_mode = _get_host_rng_state(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action='always') as caught, ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, sync_debug_mode)
        torch.cuda.set_sync_debug_mode('warn')
        module_names = () if trust_code else stack.enter_context(_record_executed_modules())
        outputs = run_step()
    if untrusted := sorted(name for name in module_names if not _is_trusted(name)):
        return outputs, f'it runs code from {untrusted[0]}, which may read Python state'
    if _get_host_rng_state() != rng_state:
        return outputs, 'it draws random numbers on the host'
    if any('called a synchronizing' in str(warning.message) for warning in caught):
        return outputs, 'it synchronizes with the GPU'
    return outputs, None


class _LearningRates:
    """Mirrors the optimizer's distinct learning rates in a tensor, which a graph can read."""

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._rates = self._read_rates()
        self._initial_rates = list(dict.fromkeys(self._rates))
        self._indices = list(map(self._initial_rates.index, self._rates))
        self._tensor = torch.tensor(self._initial_rates, dtype=torch.float32, device=device)

    def _read_rates(self) -> list[float]:
        return [float(group['lr']) for group in self._optimizer.param_groups]

    def substitute_tensors(self, *_: Any) -> None:
        """Edit the merged groups, which `fuse_optimizer` discards after the step."""
        for group in self._optimizer.param_groups:
            index = self._initial_rates.index(float(group['lr']))
            group.update(lr=self._tensor[index], capturable=True)

    def update_tensor(self) -> bool:
        """Upload changed rates. Return False if groups that shared a rate no longer do."""
        if (rates := self._read_rates()) != self._rates:
            distinct = dict(zip(self._indices, rates))
            if [distinct[index] for index in self._indices] != rates:
                return False
            self._tensor.copy_(torch.tensor(list(distinct.values())), non_blocking=True)
            self._rates = rates
        return True


def _capture_graph(run_step: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        # 'thread_local', since the loader's thread may pin memory meanwhile.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool, capture_error_mode='thread_local'),
        ):
            return graph, run_step()
    except RuntimeError:
        # An invalidated capture leaves the allocator and the random generator in capture mode.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode='thread_local'):
            torch.zeros(1, device='cuda')
        raise


class GraphedStep:
    """Calls `run_step(inputs, targets)` eagerly, or replays it from a graph where that is equal.

    Args:
        run_step: The forward pass, the backward pass and the optimizer step.
        model: The model that `run_step` trains.
        optim_wrapper: Its wrapper, with an optimizer under `fuse_optimizer` and no accumulation.
        trust_code: Capture the step even if it runs code from outside `TRUSTED_PACKAGES`.
    """

    def __init__(
        self, run_step: Callable, model: nn.Module, optim_wrapper: Any, *, trust_code: bool
    ) -> None:
        self._run_step, self._model, self._wrapper = run_step, model, optim_wrapper
        self._trust_code = trust_code
        self._eager_steps_left: float = WARMUP_STEPS
        self._retry_delay = WARMUP_STEPS
        self._events: deque[torch.cuda.Event] = deque()
        self.replay_count = self._replay_count_at_probe = 0
        self.release_graph()

    def release_graph(self) -> None:
        self._graph: Any = None
        self._static_outputs: Any = None
        self._snapshots: list[StateSnapshot] = []

    def __call__(self, inputs: Tensor, targets: Tensor) -> Outputs:
        if self._snapshots and not self._is_state_unchanged(inputs, targets):
            self.release_graph()
            # Exponential backoff, for a hook that changes the model every few steps.
            was_useful = self.replay_count - self._replay_count_at_probe >= MIN_USEFUL_REPLAYS
            self._retry_delay = WARMUP_STEPS if was_useful else 2 * self._retry_delay
            self._eager_steps_left = self._retry_delay
        if self._eager_steps_left:
            self._eager_steps_left -= 1
            return self._run_step(inputs, targets)
        if not self._snapshots:
            return self._probe_step(inputs, targets)
        if self._graph is None and not self._capture_step(inputs, targets):
            return self._run_step(inputs, targets)
        return self._replay_step(inputs, targets)

    def _is_state_unchanged(self, inputs: Tensor, targets: Tensor) -> bool:
        return (
            [(tensor.shape, tensor.dtype) for tensor in (inputs, targets)] == self._signature
            and not any(snapshot.has_changed() for snapshot in self._snapshots)
            and (self._graph is None or self._learning_rates.update_tensor())
        )

    def _disable_graph(self, reason: str, level: int = logging.INFO) -> None:
        print_log(f'Fast path: the step runs without a CUDA graph: {reason}.', 'current', level)
        self.release_graph()
        self._eager_steps_left = float('inf')

    def _probe_step(self, inputs: Tensor, targets: Tensor) -> Outputs:
        global_hooks = [
            hooks
            for owner in (nn.Module, torch.optim.Optimizer)
            for name, hooks in vars(sys.modules[owner.__module__]).items()
            if name.startswith('_global_')
        ]
        model_state = StateSnapshot((self._model, global_hooks))
        self._snapshots = [model_state, StateSnapshot(self._wrapper, VOLATILE_KEYS)]
        self._signature = [(tensor.shape, tensor.dtype) for tensor in (inputs, targets)]
        self._replay_count_at_probe = self.replay_count
        outputs, reason = probe_step(lambda: self._run_step(inputs, targets), self._trust_code)
        # A graph keeps a step's memory to itself, and validation and short batches need their own.
        step_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if reason:
            self._disable_graph(reason)
        elif model_state.has_changed():
            self._disable_graph('it changes attributes of the model')
        elif any(tensor.device != inputs.device for tensor in model_state.tensors):
            self._disable_graph('the model holds a tensor on another device')
        elif self.replay_count == 0 and 2 * step_bytes > torch.cuda.mem_get_info()[0]:
            self._disable_graph('the GPU has too little free memory')
        return outputs

    def _capture_step(self, inputs: Tensor, targets: Tensor) -> bool:
        """Record the step without executing it, and return whether that succeeded."""
        self._static_inputs = inputs.clone(), targets.clone()
        optimizer, step_count = self._wrapper.optimizer, self._wrapper._inner_count
        self._learning_rates = _LearningRates(optimizer, inputs.device)

        def run_static_step() -> Tensor:
            outputs = self._run_step(*self._static_inputs)
            self._output_names = list(outputs)
            return torch.stack(list(outputs.values()))

        try:
            with optimizer.register_step_pre_hook(self._learning_rates.substitute_tensors):
                self._graph, self._static_outputs = _capture_graph(run_static_step)
        except RuntimeError as error:
            self._wrapper.zero_grad()
            if any(snapshot.has_changed() for snapshot in self._snapshots):
                error.add_note('Set fast.cuda_graph=False to train without a CUDA graph.')
                raise  # it failed midway through changing Python state
            self._disable_graph(f'the capture failed ({get_first_line(error)})', logging.WARNING)
            return False
        finally:
            self._wrapper._inner_count = step_count
        if self.replay_count == 0:
            print_log('Fast path: the step runs as one CUDA graph.', 'current')
        return True

    def _replay_step(self, inputs: Tensor, targets: Tensor) -> Outputs:
        for static, tensor in zip(self._static_inputs, (inputs, targets)):
            static.copy_(tensor)
        self._graph.replay()
        self._wrapper._inner_count += 1
        self.replay_count += 1
        self._events.append(torch.cuda.current_stream().record_event())
        if len(self._events) > MAX_QUEUED_STEPS:
            self._events.popleft().synchronize()
        return dict(zip(self._output_names, self._static_outputs.clone().unbind()))
