"""The options of decoding, which a checkpoint stores in its pipeline."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from ..errors import ConfigError

WHITE = (255, 255, 255)


class DecodingOptions(NamedTuple):
    """The options that `LoadImageFromFile` adds to MMCV's. Checkpoints store them by these names.

    Attributes:
        value_range: The samples that become 0 and 255 in an image of more than 8 bits. None
            scales by the bit depth.
        background: The RGB color behind transparent pixels.
        min_side: An image is halved while its shorter side keeps at least this many pixels.
    """

    value_range: tuple[int, int] | None = None
    background: tuple[int, ...] = WHITE
    min_side: int | None = None

    @classmethod
    def from_config(cls, loader: Mapping[str, Any]) -> Self:
        """Read and validate the options in a loading transform's config."""
        values = {key: loader[key] for key in cls._fields if loader.get(key) is not None}
        for key, value in values.items():
            if key == 'min_side':
                expected, is_valid = 'a positive integer', type(value) is int and value > 0
            elif key == 'background':
                expected, is_valid = '(R, G, B) in 0 to 255', _is_integer_sequence(value, 3, 255)
            else:
                expected = '(low, high) with 0 <= low < high <= 65535'
                is_valid = _is_integer_sequence(value, 2, 65535) and value[0] < value[1]
            if not is_valid:
                raise ConfigError(f"LoadImageFromFile's {key} must be {expected}, got {value!r}.")
            values[key] = value if key == 'min_side' else tuple(value)
        return cls(**values)


DEFAULT_OPTIONS = DecodingOptions()


def _is_integer_sequence(value: Any, length: int, maximum: int) -> bool:
    has_length = isinstance(value, list | tuple) and len(value) == length
    return has_length and all(type(item) is int and 0 <= item <= maximum for item in value)
