"""Records in each checkpoint what it trained on."""

import json
import os
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import TestLoop

from ..checkpoints.checkpoint import FORMAT_VERSION, Checkpoint
from ..checkpoints.saved_config import PATH_TABLE, encode_paths, read_path_table
from ..datasets import LabelledImages
from ..datasets.common import get_inner_datasets
from ..datasets.dataset_index import read_dataset_index
from ..datasets.image_identity import DataRecord
from ..datasets.saved_split import SavedSplit, fetch_split
from ..files import write_atomically
from ..models import resolve_timm_config


def list_labelled_datasets(dataset: Any) -> list[LabelledImages]:
    """Return the `LabelledImages` in a built dataset, also inside wrappers."""
    wrapped = [dataset.dataset] if hasattr(dataset, 'dataset') else getattr(dataset, 'datasets', ())
    if isinstance(dataset, LabelledImages):
        return [dataset]
    return [inner for item in wrapped for inner in list_labelled_datasets(item)]


def copy_loader_config(loader: Any) -> tuple[Any, list[dict]]:
    """Return a copy of a loader's config, and the configs of the `LabelledImages` in it."""
    if not (isinstance(loader, dict) and 'LabelledImages' in str(loader)):
        return loader, []
    datasets = get_inner_datasets((loader := deepcopy(loader))['dataset'])
    return loader, [item for item in datasets if 'LabelledImages' in str(item['type'])]


def select_model_for_loader(
    checkpoint: Checkpoint, loader: Any, splits: dict[str, SavedSplit]
) -> Checkpoint:
    """Return the checkpoint's validation model, if a loader's config gives its validation split."""
    _, datasets = copy_loader_config(loader)
    if len(datasets) != 1 or not checkpoint.has_validation_model:
        return checkpoint
    if (dataset := datasets[0]).get('split') not in ('val', 'test'):
        return checkpoint
    classes = dataset.get('classes') or checkpoint.classes
    samples = read_dataset_index(dataset['data_root'], dataset.get('image_dir'), classes).samples
    given = [sample for sample in samples if sample.split != 'train']
    candidates = given if given and dataset['split'] == 'test' else samples
    return checkpoint.select_held_out_model(fetch_split(dataset, splits).list_digests(candidates))


class ProvenanceHook(Hook):
    """Adds `meta['fgreg']` to a checkpoint, and takes the absolute paths out of it."""

    priority = 'LOWEST'

    def __init__(self) -> None:
        self.history: DataRecord | None = None  # of the checkpoint that the run starts from
        self._metadata: dict | None = None

    def _collect_metadata(self, runner: Any) -> dict:
        work_dir = Path(runner.work_dir)
        config = runner.cfg.to_dict()
        if 'backbone' in config.get('model', ()):  # a hub or local name would not load on its own
            config['model']['backbone'] = resolve_timm_config(config['model']['backbone'])
            if 'made_with' in config:
                config['made_with']['backbone'] = config['model']['backbone'].get('model_name')
        config, paths = encode_paths(config, work_dir)
        table = read_path_table(work_dir) | paths
        write_atomically(work_dir / PATH_TABLE, json.dumps(table, indent=2).encode())
        record = self.history
        for dataset in list_labelled_datasets(runner.train_dataloader.dataset):
            record = dataset.compute_data_record().merge(record or DataRecord())
        fgreg = {'format_version': FORMAT_VERSION, 'data': record and record.serialize()}
        # Unformatted, as yapf takes longer than a small run's epoch.
        return {'cfg': Config(config, format_python_code=False).pretty_text, 'fgreg': fgreg}

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        self._metadata = self._metadata or self._collect_metadata(runner)
        checkpoint['meta'] |= self._metadata
        runtime_info = checkpoint['message_hub']['runtime_info']
        runtime_info['cfg'] = self._metadata['cfg']
        for key, value in runtime_info.items():
            if 'ckpt' in key and isinstance(value, str):
                runtime_info[key] = os.path.basename(value)


class StockProvenanceHook(ProvenanceHook):
    """For MMEngine's own Runner, which builds the test data before it reads the checkpoint."""

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        stored = checkpoint.get('meta', {}).get('fgreg', {}).get('data')
        self.history = stored and DataRecord.deserialize(stored)
        loader, datasets = copy_loader_config(runner.cfg.get('test_dataloader'))
        if self.history and datasets and isinstance(runner._test_loop, TestLoop):
            for dataset in datasets:
                dataset['saved_split'] = SavedSplit(history=self.history)
            runner.test_loop.dataloader = runner.build_dataloader(loader)
