"""Finds a backbone's stages, layouts and unused parameters from one forward pass.

The pass records each module's outputs as nodes of the autograd graph. A module is a *cut* if every
path from the image to the final features goes through its outputs, as for a stage or a residual
block and not for a layer inside one. Stages are runs of cuts with the same resolution.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .layer_features import flatten_tensors

BATCH_SIZE = 2  # some backbones squeeze a batch of one
MAX_PREFIX_TOKENS = 8
# A downsampling block may begin with this many weighted layers at its input's resolution.
MAX_LAYERS_BEFORE_STRIDE = 2
# A network is isotropic, like a ViT, if its last resolution has more of its weighted layers.
ISOTROPIC_FRACTION = 2 / 3


class FeatureFormat(NamedTuple):
    """How to read a tensor as a feature map."""

    layout: str
    channels: int
    position_count: int
    prefix_tokens: int = 0


@dataclass(eq=False)
class ModuleCall:
    """One call of a module. `start` and `end` count the weighted layers that have run by then."""

    path: str
    module: nn.Module
    start: int
    end: int
    nodes: list[Any]
    shapes: list[torch.Size]
    input_shape: torch.Size | None


def _walk_graph(roots: Iterable[Any], barrier: Collection[Any] = ()) -> Iterator[Any]:
    """Yield the autograd nodes that `roots` depend on, without passing through `barrier`."""
    pending = [node for node in roots if node is not None]
    visited = {None, *pending}
    while pending:
        yield (node := pending.pop())
        for parent, _ in () if node in barrier else node.next_functions:
            if parent not in visited:
                visited.add(parent)
                pending.append(parent)


class Trace:
    """A pass of random images through `model`, which it puts in eval mode and unfreezes.

    Args:
        model: A disposable model.
        forward: The function to trace, from images to any nesting of tensors.
        input_shape: (C, H, W) of an image.
    """

    def __init__(self, model: nn.Module, forward: Callable, input_shape: Sequence[int]) -> None:
        self.model, self.input_shape, self.image_size = model, input_shape, input_shape[1:]
        self._calls: list[ModuleCall] = []
        self._starts: list[int] = []
        self._layer_count = 0
        self._last_layer: tuple[ModuleCall, Tensor] | None = None
        for _ in range(2):  # eval() may freeze stages, and may cache tensors made from weights
            model.eval()
            model.requires_grad_(True)
        images = torch.rand(BATCH_SIZE, *input_shape, requires_grad=True).clone()
        self._image_node = images.grad_fn
        with ExitStack() as stack:
            # The graph is only walked, so it needs no activations.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(id, id))  # type: ignore[arg-type]
            for path, module in model.named_modules():
                if getattr(module, 'with_cp', False):  # checkpointing hides a block's graph
                    module.with_cp = False
                stack.enter_context(module.register_forward_pre_hook(self._start_call))
                stack.enter_context(module.register_forward_hook(partial(self._end_call, path)))
            self.output = forward(images)

    def _start_call(self, module: nn.Module, inputs: tuple) -> None:
        self._starts.append(self._layer_count)

    def _end_call(self, path: str, module: nn.Module, inputs: tuple, output: Any) -> None:
        start, is_weighted = self._starts.pop(), getattr(module, 'weight', None) is not None
        is_weighted = is_weighted and getattr(module.weight, 'ndim', 0) > 1
        self._layer_count += is_weighted
        tensors, input_tensors = flatten_tensors(output), flatten_tensors(inputs)
        if not tensors or (input_tensors and output is input_tensors[0] and not is_weighted):
            return  # an identity, or an activation in place, which the enclosing call covers
        nodes, shapes = [item.grad_fn for item in tensors], [item.shape for item in tensors]
        input_shape = input_tensors[0].shape if input_tensors else None
        call = ModuleCall(path, module, start, self._layer_count, nodes, shapes, input_shape)
        self._calls.append(call)
        if is_weighted:
            self._last_layer = call, tensors[0].detach().clone()

    @cached_property
    def _grid_sizes(self) -> list[set[int]]:
        """The plausible patch counts: of convolutions' outputs, and of halved resolutions."""
        convolutions = [call for call in self._calls if isinstance(call.module, nn.Conv2d)]
        grids = {tuple(call.shapes[0][-2:]) for call in convolutions}
        halved = {
            math.prod(round_side(side / 2**power) for side in grid)
            for grid in (*grids, self.image_size)
            for power in range(7)
            for round_side in (math.floor, math.ceil)
        }
        return [{math.prod(grid) for grid in grids} - {1}, halved - {0, 1}]

    def get_format(self, shape: Sequence[int]) -> FeatureFormat | None:
        """Return how a tensor of `shape` holds positions, or None if it has none."""
        if len(shape) not in (3, 4) or shape[0] != BATCH_SIZE:
            return None
        if len(shape) == 4:
            height, width = self.image_size
            for layout in ('NCHW', 'NHWC'):
                channels, rows, columns = (shape[layout.index(axis)] for axis in 'CHW')
                if abs(rows * width / height - columns) <= 1.5 * (height != width):
                    return FeatureFormat(layout, channels, rows * columns)
            return None
        # A flattened (B, C, H, W) map is told from tokens by the map that it came from.
        maps = {(s[1], s[2] * s[3]) for call in self._calls for s in call.shapes if len(s) == 4}
        is_flattened = (shape[1], shape[2]) in maps and (shape[2], shape[1]) not in maps
        for grid_sizes in self._grid_sizes:
            for layout in ('NCL', 'NLC') if is_flattened else ('NLC', 'NCL'):
                channels, length = (shape[layout.index(axis)] for axis in 'CL')
                for prefix in range(MAX_PREFIX_TOKENS + 1):
                    if length - prefix in grid_sizes:
                        return FeatureFormat(layout, channels, length - prefix, prefix)
        return None

    def get_call(self, path: str) -> ModuleCall | None:
        return next((call for call in reversed(self._calls) if call.path == path), None)

    def get_smallest_map(self, call: ModuleCall) -> tuple[int, FeatureFormat] | None:
        """Return the negative index and the format of the call's output with fewest positions."""
        formats = enumerate(map(self.get_format, call.shapes), -len(call.shapes))
        maps = [(index, feature_format) for index, feature_format in formats if feature_format]
        return min(maps, key=lambda item: item[1].position_count, default=None)

    def _count_positions(self, call: ModuleCall) -> int:
        smallest = self.get_smallest_map(call)
        return smallest[1].position_count if smallest else 0

    def find_cuts(self, features: Sequence[Tensor]) -> list[ModuleCall]:
        """Return the cuts with spatial outputs on the way to `features`, in order."""
        roots = [feature.grad_fn for feature in features]
        ancestors, call_counts = set(_walk_graph(roots)), Counter(c.path for c in self._calls)
        cuts = [
            call
            for call in self._calls
            if call.end and call_counts[call.path] == 1 and self._count_positions(call)
            if not ancestors.isdisjoint(call.nodes)
            if self._image_node not in _walk_graph(roots, set(call.nodes))
        ]
        for index, (before, after) in enumerate(pairwise(cuts), 1):
            is_pooled = self._count_positions(after) == 1 < self._count_positions(before)
            if is_pooled and after.end == before.end:  # what follows global pooling is no stage
                return cuts[:index]
        return cuts

    def find_source_path(self, features: Sequence[Tensor]) -> str:
        """Return the path of the last stage before `features`, not of a module around it."""
        cuts = self.find_cuts(features)
        stages = [cut for cut in cuts if cut.end - cut.start <= ISOTROPIC_FRACTION * cut.end]
        return (stages or cuts)[-1].path if cuts else 'backbone'

    def find_mid_stage(self, features: Sequence[Tensor]) -> ModuleCall | None:
        """Return the end of the penultimate stage, or an isotropic network's penultimate block."""
        if not (cuts := self.find_cuts(features)):
            return None
        last, sizes = cuts[-1], {cut: self._count_positions(cut) for cut in cuts}
        if larger := [cut for cut in cuts if sizes[cut] > sizes[last]]:
            stage = [cut for cut in larger if sizes[cut] == sizes[larger[-1]]]
            outside = [cut for cut in stage if not self._precedes_stride(cut)] or stage
            # VGG's last stage ends with pooling, so its input has the previous resolution.
            mid = stage[0] if outside[-1].end == last.end else outside[-1]
            if last.end - mid.end <= ISOTROPIC_FRACTION * last.end:
                return mid
        blocks = [cut for cut in cuts if cut.end > cut.start and cut.end >= last.end / 3]
        kinds = [(cut.path.rpartition('.')[0], type(cut.module)) for cut in blocks]
        for index in reversed(range(len(blocks))):
            if siblings := [
                cut for cut, kind in zip(blocks, kinds[:index]) if kind == kinds[index]
            ]:
                return siblings[-1]
        return next((cut for cut in reversed(cuts) if cut.end < last.end), last)

    def _precedes_stride(self, cut: ModuleCall) -> bool:
        """Return whether `cut` is at the start of a downsampling block, not a stage's end."""
        return any(
            cut.path.startswith(f'{call.path}.')
            and 0 < self._count_positions(call) < self._count_positions(cut)
            and cut.end - call.start <= MAX_LAYERS_BEFORE_STRIDE
            for call in self._calls
        )

    def find_logits_layer(
        self, feature: Tensor, class_counts: Collection[Any]
    ) -> ModuleCall | None:
        """Return the last weighted layer if `feature` is its output for one of `class_counts`."""
        if self._last_layer is None or feature[0].numel() not in class_counts:
            return None
        call, logits = self._last_layer
        if logits.numel() != feature.numel() or logits[0].numel() != logits.shape[1]:
            return None
        logits, feature = logits.flatten(1), feature.flatten(1)
        forms = logits, logits.softmax(1), logits.log_softmax(1)
        return call if any(torch.equal(feature, form) for form in forms) else None

    def count_used_parameters(self, features: Sequence[Tensor]) -> tuple[int, int]:
        """Return how many of the backbone's parameters `features` depend on, and their total."""
        nodes = _walk_graph(feature.grad_fn for feature in features)
        used = {node.variable for node in nodes if hasattr(node, 'variable')}
        weights = list(self.model.get_submodule('backbone').parameters())
        return sum(w.numel() for w in weights if w in used), sum(w.numel() for w in weights)
