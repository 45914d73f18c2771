"""Draws textured scenes, and the frames that a camera's burst would give of them."""

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance

TINTS = {'auk': (70, 0, 0), 'tit': (0, 70, 0), 'wren': (0, 0, 70)}


def draw_scene(random, tint=(0, 0, 0)):
    layers = (Image.fromarray(random.integers(0, 256, (n, n), np.uint8)) for n in (3, 20))
    coarse, fine = (np.asarray(layer.resize((96, 80), Image.BICUBIC)) for layer in layers)
    return Image.fromarray(((0.45 * coarse + 0.25 * fine)[..., None] + tint).astype(np.uint8))


def save_frame(scene, path, random):
    path.parent.mkdir(parents=True, exist_ok=True)
    left, top, right, bottom = random.uniform(0, 4, 4)
    frame = scene.crop((left, top, scene.width - right, scene.height - bottom))
    ImageEnhance.Brightness(frame).enhance(random.uniform(0.9, 1.1)).save(path, quality=85)


def create_bursts(root, scene_count, frame_count, seed=0):
    """Write CLASS/SCENE_FRAME.jpg for three classes, which differ in tint."""
    random = np.random.default_rng(seed)
    for label, tint in TINTS.items():
        for index in range(scene_count):
            scene = draw_scene(random, tint)
            for frame in range(frame_count):
                save_frame(scene, root / label / f'{seed}{index}_{frame}.jpg', random)
    return root


def create_arrows(root, count, seed=0):
    """Write the classes 'left' and 'right', which are each other's mirror images."""
    random = np.random.default_rng(seed)
    for label, sign in (('left', -1), ('right', 1)):
        (root / label).mkdir(parents=True)
        for index in range(count):
            image, (x, y) = Image.new('RGB', (64, 64), 'white'), 32 + random.uniform(-3, 3, 2)
            points = [(x + 22 * sign, y), (x - 18 * sign, y - 20), (x - 18 * sign, y + 20)]
            ImageDraw.Draw(image).polygon(points, tuple(random.integers(0, 20, 1).tolist() * 3))
            image.save(root / label / f'{index}.png')
    return root


def create_camera_frames(root, camera_count, counts):
    """Write each fixed camera's frames: `counts` of each class, a small spot or nothing."""
    random = np.random.default_rng(0)
    for camera in range(camera_count):
        background = draw_scene(random)
        for label, count in counts.items():
            for index in range(count):
                frame, (x, y) = background.copy(), random.integers(10, 60, 2)
                if label != 'empty':
                    ImageDraw.Draw(frame).ellipse((x, y, x + 9, y + 9), label)
                save_frame(frame, root / label / f'{camera}_{index}.jpg', random)
    return root
