"""The settings of a robustness evaluation: shared by configs, the command and Python."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from ..attacks.ball import NORMS, parse_eps
from ..errors import UsageError

PROTOCOLS = ('reliable', 'paper', 'autoattack', 'corruptions', 'blackbox')
SHORT_NAMES = ('fgsm', 'pgd', 'square', 'jsma', 'newtonfool')
PAPER_SETUPS = ('fmnist', 'cifar', 'fine-grained', 'imagenet')
DEFAULT_EPS = {'Linf': 8 / 255, 'L2': 0.5}


def _to_list(value: Any) -> list:
    if value is None:
        return []
    is_iterable = isinstance(value, Iterable) and not isinstance(value, str | dict)
    return list(value) if is_iterable and getattr(value, 'ndim', None) != 0 else [value]


def _check_choice(name: str, value: Any, choices: Collection) -> None:
    if value not in choices:
        raise UsageError(f'`{name}` must be one of {", ".join(choices)}, got {value!r}.')


@dataclass
class RobustnessConfig:
    """Validates and normalizes the settings on construction.

    Attributes:
        eps: One radius or several, in pixel units, such as '8/255' or 0.03. The first gives the
            headline. By default 8/255 for 'Linf', 0.5 for 'L2', and the paper's under 'paper'.
        norm: 'Linf' or 'L2'.
        protocol: One or more of `PROTOCOLS`. 'reliable' always runs.
        attacks: Further attacks through ART: any of `SHORT_NAMES`, the name of an ART evasion
            class, or a dict with such a name as `type` and the class's arguments.
        checks: Whether to run the masking checks.
        max_images: Evaluate a seeded sample of this many images.
        batch_size: Images per pass; by default chosen from their size and the device.
        seed: Seeds the sample of images and every attack.
        bf16: Attack in bf16. Successes are still verified in fp32.
        paper_setup: Which dataset's settings of Tables 5 and 6 to use; by default inferred.
    """

    eps: Any = None
    norm: str = 'Linf'
    protocol: Any = 'reliable'
    attacks: Any = ()
    checks: bool = True
    max_images: int | None = None
    batch_size: int | None = None
    seed: int = 0
    bf16: bool = False
    paper_setup: str | None = None

    def __post_init__(self) -> None:
        self.norm = {norm.lower(): norm for norm in NORMS}.get(str(self.norm).lower(), self.norm)
        _check_choice('norm', self.norm, NORMS)
        self.eps = list(dict.fromkeys(parse_eps(eps, self.norm) for eps in _to_list(self.eps)))
        self.protocol = list(dict.fromkeys(['reliable', *_to_list(self.protocol)]))
        for protocol in self.protocol:
            _check_choice('protocol', protocol, PROTOCOLS)
        if 'paper' in self.protocol and self.norm != 'Linf':
            raise UsageError("The paper's protocol is defined only for `norm` 'Linf'.")
        if self.paper_setup is not None:
            _check_choice('paper_setup', self.paper_setup, PAPER_SETUPS)
        self.attacks = [self._parse_attack(attack) for attack in _to_list(self.attacks)]
        for name in ('max_images', 'batch_size'):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value > 0):
                raise UsageError(f'`{name}` must be a positive integer, got {value!r}.')
        if not (isinstance(self.seed, int) and 0 <= self.seed < 2**32):
            raise UsageError(f'`seed` must be an integer from 0 to 2**32 - 1, got {self.seed!r}.')

    def _parse_attack(self, attack: Any) -> str | dict:
        if isinstance(attack, str) and attack.lower() in SHORT_NAMES:
            return attack.lower()
        from ..attacks import art_attacks

        options = dict(attack) if isinstance(attack, dict) else {'type': attack}
        attack_class = art_attacks.get_attack_class(str(options.get('type')))
        names = art_attacks.get_parameter_names(attack_class)
        if unknown := options.keys() - names - {'type'}:
            raise UsageError(f'{options["type"]} takes no {", ".join(sorted(unknown))}.')
        if options.get('targeted'):
            raise UsageError('`attacks` are untargeted: remove targeted=True.')
        if art_attacks.accepts_radius(attack_class) and options.keys() & {'eps', 'norm'}:
            raise UsageError(f'Set `eps` and `norm` beside `attacks`, not in {options["type"]}.')
        if art_attacks.accepts_radius(attack_class) and 'norm' not in names and self.norm != 'Linf':
            raise UsageError(f"{options['type']} supports only `norm` 'Linf'.")
        return options
