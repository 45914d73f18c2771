"""Draw the tutorial's images: python tools/make_example_images.py [OUTPUT_DIRECTORY].

It writes `birds/`, with one wrong label and one duplicate for the audit to find, and `new_photos/`.
The species differ only in small parts, while pose, body color and background vary.
"""

import argparse
import random
import shutil
from pathlib import Path

from PIL import Image, ImageDraw

IMAGE_SIZE = (320, 240)
SPRITE_SIDE = 400
IMAGES_PER_CLASS = 20
# The colors of the parts that identify each species.
SPECIES = {
    'robin': {'breast': '#e2571e'},
    'tit': {'breast': '#e8d43c', 'cap': '#2f6fd0'},
    'wren': {'wing_bars': '#f4efe2'},
}


def draw_bird(part_colors: dict[str, str], rng: random.Random) -> Image.Image:
    """Return a bird that faces right, on a transparent square."""
    sprite = Image.new('RGBA', (SPRITE_SIDE, SPRITE_SIDE))
    draw = ImageDraw.Draw(sprite)
    hue, lightness = rng.randint(20, 45), rng.randint(32, 50)
    body, wing = (f'hsl({hue}, 30%, {value}%)' for value in (lightness, lightness - 14))
    tail_y, belly_y = rng.randint(130, 250), rng.randint(275, 305)
    for x in (185, 215):
        draw.line([(x, 270), (x - 5, 335), (x + 20, 338)], '#3a2e25', 6)
    draw.polygon([(140, 195), (35, tail_y), (40, tail_y + 32), (140, 250)], wing)
    draw.ellipse((100, 150, 300, belly_y), body)
    draw.pieslice((100, 150, 300, belly_y), -25, 85, part_colors.get('breast', body))
    draw.polygon([(310, 130), (360, 147), (310, 160)], '#2b2b2b')
    draw.ellipse((220, 95, 320, 195), body)
    draw.chord((220, 95, 320, 195), 200, 340, part_colors.get('cap', body))
    draw.ellipse((284, 132, 298, 146), 'black')
    draw.ellipse((115, 185, 235, 250), wing)
    for x in (145, 170, 195):
        draw.line([(x + 8, 195), (x, 240)], part_colors.get('wing_bars', wing), 8)
    return sprite


def draw_image(part_colors: dict[str, str], rng: random.Random) -> Image.Image:
    """Return a bird in a random pose, in front of random foliage."""
    width, height = IMAGE_SIZE
    image = Image.new('RGB', IMAGE_SIZE, f'hsl({rng.randint(60, 220)}, 40%, 75%)')
    draw = ImageDraw.Draw(image)
    for _ in range(rng.randint(10, 50)):
        center = (rng.randrange(width), rng.randrange(height))
        color = f'hsl({rng.randint(70, 160)}, 35%, {rng.randint(40, 80)}%)'
        draw.circle(center, rng.randint(6, 40), color)
    side = rng.randint(160, height)
    sprite = draw_bird(part_colors, rng).rotate(rng.uniform(-25, 25)).resize((side, side))
    if rng.random() < 0.5:
        sprite = sprite.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    position = (rng.randint(30, width - side - 30), rng.randint(0, height - side))
    image.paste(sprite, position, sprite)
    return image


def write_images(output_directory: Path, images_per_class: int = IMAGES_PER_CLASS) -> None:
    """Write both directories, which must not exist."""
    rng = random.Random(0)
    birds, new_photos = output_directory / 'birds', output_directory / 'new_photos'
    birds.mkdir(parents=True)
    new_photos.mkdir()
    for name, part_colors in SPECIES.items():
        (birds / name).mkdir()
        for index in range(images_per_class):
            draw_image(part_colors, rng).save(birds / name / f'{index:02}.jpg')
        draw_image(part_colors, rng).save(new_photos / f'{name}.jpg')
    draw_image(SPECIES['robin'], rng).save(birds / 'wren' / 'mislabeled.jpg')
    shutil.copy(birds / 'tit' / '00.jpg', birds / 'tit' / 'copy.jpg')


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('output_directory', nargs='?', type=Path, default=Path())
    try:
        write_images(parser.parse_args().output_directory)
    except FileExistsError as error:
        parser.error(f'{error.filename} already exists.')
