"""Draws saliency maps over the part of an image that the model's input covers."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..explain.saliency import compute_cell_centers

DISPLAY_SIZE = 384
MARGIN_BRIGHTNESS = 0.3
POSITIVE_COLOR, NEGATIVE_COLOR = (255, 60, 20), (30, 120, 255)
PART_COLORS = (
    *((255, 59, 48), (255, 214, 10), (48, 230, 88), (40, 150, 255), (235, 80, 255)),
    *((0, 240, 230), (255, 150, 30), (255, 170, 200), (190, 255, 120), (170, 150, 255)),
)
FONT, LINE_HEIGHT = ImageFont.load_default(17), 21


def resize_for_display(image: np.ndarray) -> np.ndarray:
    scale = DISPLAY_SIZE / max(image.shape[:2])
    size = [max(round(side * scale), 1) for side in image.shape[1::-1]]
    upsampling = cv2.INTER_CUBIC if scale < 4 else cv2.INTER_NEAREST_EXACT
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else upsampling)


def _make_unit_transform(shape: Sequence[int]) -> np.ndarray:
    """Return the affine map from an array's indices (x, y, 1) to its cells' centers in [0, 1]."""
    height, width = shape[:2]
    return np.array([[1 / width, 0, 0.5 / width], [0, 1 / height, 0.5 / height], [0, 0, 1]])


def _normalize(values: np.ndarray) -> np.ndarray:
    return values / max(np.abs(values).max(), 1e-30)


def _blend(base: np.ndarray, color: np.ndarray | Sequence[int], opacity: np.ndarray) -> np.ndarray:
    return base + (np.asarray(color, np.float32) - base) * opacity[..., None]


def _add_legend(
    drawing: Image.Image, labels: Sequence[str], colors: Sequence[tuple]
) -> Image.Image:
    """Append a legend below the image, so that it covers no part of it."""
    step = max(FONT.getlength(label) for label in labels) + 8
    columns = max(int(drawing.width // step), 1)
    height = drawing.height + math.ceil(len(labels) / columns) * LINE_HEIGHT
    result = Image.new('RGB', (drawing.width, height), 'white')
    result.paste(drawing)
    draw = ImageDraw.Draw(result)
    for index, (label, color) in enumerate(zip(labels, colors)):
        left, top = index % columns * step, drawing.height + index // columns * LINE_HEIGHT
        draw.rectangle((left, top, left + step, top + LINE_HEIGHT), color)
        draw.text((left + 4, top), label, 'black', FONT)
    return result


class Canvas:
    """An image to draw on. The area outside the model's input is darkened in every drawing."""

    def __init__(self, image: np.ndarray, transform: np.ndarray) -> None:
        self._image, self._transform = image.astype(np.float32), transform
        self._gray = 0.7 * self._image.mean(2, keepdims=True)  # a background for the colors
        self._is_input = self._warp(np.ones((1, 1), np.float32), True, cv2.BORDER_CONSTANT) > 0

    def _warp(
        self, values: np.ndarray, use_nearest: bool = False, border: int = cv2.BORDER_REPLICATE
    ) -> np.ndarray:
        """Resample an array that covers the model's input to the image's coordinates."""
        to_input = np.linalg.inv(self._transform @ _make_unit_transform(values.shape))
        matrix = (to_input @ _make_unit_transform(self._image.shape))[:2]
        flags = cv2.WARP_INVERSE_MAP | (cv2.INTER_NEAREST if use_nearest else cv2.INTER_LINEAR)
        return cv2.warpAffine(values, matrix, self._image.shape[1::-1], None, flags, border)

    def _darken_margins(self, pixels: np.ndarray) -> Image.Image:
        pixels = np.where(self._is_input[..., None], pixels, MARGIN_BRIGHTNESS * self._image)
        return Image.fromarray(pixels.round().astype(np.uint8))

    def draw_heat_map(self, heat: np.ndarray, pixels: np.ndarray | None = None) -> Image.Image:
        """Draw a map in [0, 1] over the image, or over the input `pixels` (H, W, C)."""
        base = self._image if pixels is None else 255 * np.atleast_3d(self._warp(pixels))
        heat = self._warp(heat).clip(0, 1)
        colors = cv2.applyColorMap((255 * heat).astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]
        return self._darken_margins(_blend(base, colors, 0.25 + 0.35 * heat))

    def draw_regions(self, evidence: np.ndarray) -> Image.Image:
        values = self._warp(_normalize(evidence), use_nearest=True)
        colors = np.where(values[..., None] > 0, POSITIVE_COLOR, NEGATIVE_COLOR)
        return self._darken_margins(_blend(self._gray, colors, 0.85 * np.sqrt(np.abs(values))))

    def draw_parts(
        self, maps: np.ndarray, regions: Sequence[int], labels: list[str]
    ) -> Image.Image:
        """Color each pixel after the part whose map, relative to its peak, is highest there."""
        strengths = np.stack([self._warp(_normalize(part.clip(0))) for part in maps])
        colors = np.array(PART_COLORS)[strengths.argmax(0)]
        drawing = self._darken_margins(_blend(self._gray, colors, 0.8 * strengths.max(0) ** 2))
        centers = compute_cell_centers(self._transform, *maps.shape[1:]) * drawing.size
        for region, color in zip(regions, PART_COLORS):
            x, y = centers[region]
            ImageDraw.Draw(drawing).ellipse((x - 4, y - 4, x + 4, y + 4), color, 'black')
        return _add_legend(drawing, labels, PART_COLORS)

    def draw_filters(self, maps: np.ndarray, labels: Sequence[str]) -> Image.Image:
        """Draw the maps side by side, each at half size."""
        half = Canvas(np.asarray(Image.fromarray(np.uint8(self._image)).reduce(2)), self._transform)
        tiles = [
            _add_legend(half.draw_heat_map(_normalize(values)), [label], [(255, 255, 255)])
            for values, label in zip(maps, labels)
        ]
        return Image.fromarray(np.hstack([np.asarray(tile) for tile in tiles]))
