"""Counts the images on which an `--include-preprocessing` file gives the label of `predict`."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fgreg_plugin import export_model, predict
from fgreg_plugin.images.image_files import list_images


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('checkpoint')
    parser.add_argument('directory', help='of images, at any depth')


def classify_with_onnx(model_path: Path, paths: list[str]) -> list[str]:
    """Return each image's label as the tutorial computes it, with onnxruntime and Pillow alone."""
    import onnxruntime  # an optional dependency

    session = onnxruntime.InferenceSession(model_path)
    classes = json.loads(session.get_modelmeta().custom_metadata_map['classes'])
    images = (np.asarray(ImageOps.exif_transpose(Image.open(p)).convert('RGB')) for p in paths)
    return [classes[session.run(['scores'], {'image': image})[0].argmax()] for image in images]


def run(args: argparse.Namespace) -> None:
    paths = list_images(args.directory)[0]
    expected = [prediction.labels[0] for prediction in predict(args.checkpoint, paths)]
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, 'model.onnx')
        export_model(args.checkpoint, model_path, include_preprocessing=True)
        actual = classify_with_onnx(model_path, paths)
    print(f'{sum(map(str.__eq__, actual, expected))} of {len(paths)} labels agree')
