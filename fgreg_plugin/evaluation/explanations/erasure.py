"""The transform of ACAD's erasure experiment."""

import os
import pickle
import subprocess
import sys
import threading
import zlib
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import torch.nn.functional as F
from mmcv.transforms import BaseTransform
from mmpretrain.registry import TRANSFORMS

from ...attacks.ball import create_image_generator
from ...datasets.class_table import ClassTableSource
from ...errors import ConfigError
from ...explain import Explainer
from ...explain.saliency import make_heat_map, rank_cells
from ...inference import load
from ...optimization.isolation import isolate_global_state

REGIONS = ('most', 'second')
_TEACHER_LOCK = threading.Lock()  # the image cache is filled by threads that share the teacher


@lru_cache(1)
def _load_teacher(checkpoint: Path, version: tuple[int, int]) -> tuple[Any, Explainer]:
    with isolate_global_state(0, torch.device('cpu')):  # preserves the RNG state
        model = load(checkpoint)
        return model, Explainer(model, torch.rand(1, *model.input_shape))


def _compute_grad_cam(teacher_key: tuple, pixels: np.ndarray, label: int) -> np.ndarray:
    with _TEACHER_LOCK:
        model, explainer = _load_teacher(*teacher_key)
        image = model.convert_pipeline_output(
            torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
        )
        images = F.interpolate(image[None], model.input_shape[1:], mode='bilinear')
        return explainer(images, label).grad_cam_cells.numpy()


def _serve_grad_cam(output: BinaryIO) -> None:
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(_compute_grad_cam(*pickle.load(sys.stdin.buffer)), output)
        output.flush()


@cache
def _start_grad_cam_server() -> Any:
    """Start a process that exits with this worker, which as a daemon cannot use multiprocessing."""
    code = 'import sys; output, sys.stdout = sys.stdout.buffer, sys.stderr; '
    code += f'import {__name__} as module; module._serve_grad_cam(output)'
    env = os.environ | {'PYTHONPATH': os.pathsep.join(sys.path), 'OMP_NUM_THREADS': '1'}
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, '-c', code], stdin=pipe, stdout=pipe, env=env)


@cache
def _can_use_autograd(process_id: int) -> bool:
    """Return False in a process that was forked after autograd started an accelerator's thread."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), requires_grad=True).backward()
    except RuntimeError:
        return False
    return True


@TRANSFORMS.register_module()
class EraseSalient(BaseTransform, ClassTableSource):
    """Replace a salient region with noise, as in ACAD's section 4.2.1 and Fig. 7.

    Saliency is a trained model's Grad-CAM for the true class. The paper gives no thresholds, so
    both regions have the same area. The noise depends only on the image, so the fast path can
    cache the result; put this transform before the random ones.

    Args:
        checkpoint: A model trained on the complete images. It runs on the CPU.
        region: 'most' erases the most salient region, and 'second' the next one.
        share: The fraction of the image that each region covers, up to 0.5.
    """

    is_deterministic = True

    def __init__(self, checkpoint: str, region: str = 'most', share: float = 0.2) -> None:
        if region not in REGIONS:
            raise ConfigError(f"EraseSalient's region must be one of {REGIONS}, got {region!r}.")
        if not 0 < share <= 0.5:
            raise ConfigError(f"EraseSalient's share must be in (0, 0.5], got {share}.")
        self.region, self.share = region, share
        path = Path(checkpoint).expanduser().resolve()
        self.teacher_key = path, (path.stat().st_size, path.stat().st_ctime_ns)  # keys the cache
        # The runner checks these, since another dataset's label would select the wrong region.
        self.class_tables = {str(path): _load_teacher(*self.teacher_key)[0].classes}

    def transform(self, results: dict) -> dict:
        pixels = results['img'] = np.array(results['img'], order='C')
        request = self.teacher_key, pixels, int(results['gt_label'])
        if _can_use_autograd(os.getpid()):
            cells = _compute_grad_cam(*request)
        else:
            server = _start_grad_cam_server()
            pickle.dump(request, server.stdin)
            server.stdin.flush()
            cells = pickle.load(server.stdout)
        generator = create_image_generator(zlib.crc32(pixels.data))
        ranks = rank_cells(make_heat_map(torch.from_numpy(cells), pixels.shape[:2])[0], generator)
        region_size = max(round(self.share * ranks.numel()), 1)
        mask = (ranks // region_size == REGIONS.index(self.region)).numpy()
        pixels[mask] = torch.randint(256, pixels[mask].shape, generator=generator).numpy()
        return results
