"""Times the listing, check and split of 100,000 small images."""

import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from fgreg_plugin.datasets.dataset_index import read_dataset_index
from fgreg_plugin.datasets.saved_split import SavedSplit

IMAGES, CLASSES, SIDE = 100_000, 100, 32

if __name__ == '__main__':
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory, 'data')
        for label in range(CLASSES):
            (data / str(label)).mkdir(parents=True)
            for index in range(IMAGES // CLASSES):
                file = data / str(label) / f'{index}.{"jpg" if index % 2 else "png"}'
                cv2.imwrite(str(file), random.integers(0, 256, (SIDE, SIDE, 3), np.uint8))
        for run in ('First run', 'With a saved split'):
            start = time.perf_counter()
            split = SavedSplit(file := Path(directory, 'split.json'))
            records = split.records = split.draw(read_dataset_index(str(data)).samples, 0)
            file.write_bytes(split.serialize())
            print(
                f'{run}: {len(records):,} images, {time.perf_counter() - start:.1f} s', flush=True
            )
