"""The comparisons. Our side's time includes copying the model, and both sides' the final check."""

import json
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from mmengine.device import get_device
from pyautoattack import AutoAttack
from torch import Tensor, nn

from fgreg_plugin import evaluate_robustness
from fgreg_plugin.attacks.search import AttackBatch
from fgreg_plugin.optimization.isolation import isolate_global_state
from fgreg_plugin.robustness.config import RobustnessConfig
from fgreg_plugin.robustness.plan import create_plan
from fgreg_plugin.robustness.result_cache import compute_fingerprint
from fgreg_plugin.robustness.target import EvaluationTarget, Measurement

SEED = 0
UPSTREAM_ATTACKS = {
    'paper-fgsm': evasion.FastGradientMethod,
    'paper-pgd': partial(evasion.ProjectedGradientDescent, verbose=False),
    'paper-jsma': partial(evasion.SaliencyMapMethod, verbose=False),
    'paper-newtonfool': partial(evasion.NewtonFool, verbose=False),
}


@dataclass
class Case:
    name: str
    model: nn.Module
    images: Tensor
    labels: Tensor
    eps: float

    def create_target(self) -> EvaluationTarget:
        example = self.images[:4]
        return EvaluationTarget(self.model, example)


def format_accuracy(is_correct: Tensor) -> str:
    return f'{100 * is_correct.float().mean():.1f}%'


def measure_time(function: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    """Return the result and the best time: CPU time on one CPU thread, and otherwise wall time.

    `function` must end by reading its result, which waits for a GPU.
    """
    is_single_thread = get_device() == 'cpu' and torch.get_num_threads() == 1
    clock, times = time.process_time if is_single_thread else time.perf_counter, []
    for _ in range(repeats):
        start = clock()
        result = function()
        times.append(clock() - start)
    return result, min(times)


def load_autoattack_result(case: Case, cache_dir: Path) -> tuple[Tensor, float]:
    """Return which images resist standard AutoAttack, and its time. It runs on first use."""

    def run_autoattack() -> list[bool]:
        model = deepcopy(case.model).requires_grad_(False)
        attack = AutoAttack(model, eps=case.eps, seed=SEED, device=case.images.device)
        # Its own default on small images, and ours where that would not fit.
        target = case.create_target()
        batch_size = 250 if target.has_small_images else target.model.batch_size
        attacked, _ = attack.run_standard_evaluation(
            case.images, case.labels, batch_size=batch_size
        )
        return (target.model.predict(attacked) == case.labels).tolist()

    key = compute_fingerprint({'eps': case.eps, 'count': len(case.images)}, [case.model])
    path = cache_dir / f'autoattack_{case.name}_{case.images.device.type}_{key}.json'
    if not path.exists():
        path.write_text(json.dumps(measure_time(run_autoattack)))
    is_robust, seconds = json.loads(path.read_text())
    return torch.tensor(is_robust), seconds


def compare_with_autoattack(case: Case, cache_dir: Path) -> Iterator[str]:
    evaluate = partial(evaluate_robustness, case.model, case.images, case.labels, eps=case.eps)
    evaluate(max_images=2)  # so that neither side pays for imports and for warming torch up
    expected, reference_seconds = load_autoattack_result(case, cache_dir)
    report, seconds = measure_time(evaluate)
    actual = torch.tensor([image.fooled_by[report.ball.label] is None for image in report.images])
    yield (
        f'eps {report.ball.label}, clean {report.clean_accuracy:.1f}%, reliable '
        f'{format_accuracy(actual)} in {seconds:.2f} s with checks (flagged: '
        f'{", ".join(report.flagged) or "none"}), AutoAttack {format_accuracy(expected)} in '
        f'{reference_seconds:.1f} s, {reference_seconds / seconds:.1f}x ours; fooled only by ours '
        f'{int((expected & ~actual).sum())}, only by it {int((actual & ~expected).sum())}'
    )


def _find_paper_attack(target: EvaluationTarget, name: str) -> Measurement | None:
    plan = create_plan(target, RobustnessConfig(protocol='paper', seed=SEED))
    return next((x for x in plan.measurements if x.name == name), None)


def _predict_after_our_attack(case: Case, name: str) -> Tensor:
    target = case.create_target()
    attack, frozen_model = _find_paper_attack(target, name), target.raw_model
    assert attack is not None
    sample_ids = torch.arange(len(case.images), device=case.images.device)
    with isolate_global_state(SEED, frozen_model.device):
        batch = AttackBatch(
            case.images, case.labels, frozen_model.compute_logits(case.images), sample_ids
        )
        return frozen_model.predict(attack.run(batch)).cpu()


def _predict_after_art(case: Case, target: EvaluationTarget, attack: Measurement) -> Tensor:
    class ZScoreModel(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = deepcopy(case.model)

        def forward(self, values: Tensor) -> Tensor:
            return self.model(target.space.to_pixels(values))

    frozen_model = target.model
    classifier = PyTorchClassifier(
        ZScoreModel(),
        nn.CrossEntropyLoss(),
        target.shape,
        frozen_model.num_classes,
        clip_values=target.space.clip_values,
    )
    upstream = UPSTREAM_ATTACKS[attack.name](
        classifier, batch_size=frozen_model.batch_size, **attack.options
    )
    with isolate_global_state(SEED, frozen_model.device):
        attacked = upstream.generate(target.space.from_pixels(case.images).cpu().numpy())
        return torch.tensor(
            np.argmax(classifier.predict(attacked, frozen_model.batch_size), axis=1)
        )


def compare_with_art(case: Case) -> Iterator[str]:
    target, labels = case.create_target(), case.labels.cpu()
    for name in UPSTREAM_ATTACKS:
        if (attack := _find_paper_attack(target, name)) is None:
            continue
        repeats = 1 if name == 'paper-jsma' else 2
        ours, our_time = measure_time(partial(_predict_after_our_attack, case, name), repeats)
        theirs, their_time = measure_time(
            partial(_predict_after_art, case, target, attack), repeats
        )
        yield (
            f'{name} {format_accuracy(ours == labels)} in {our_time:.2f} s; upstream ART '
            f'{format_accuracy(theirs == labels)} in {their_time:.2f} s, '
            f'{their_time / our_time:.1f}x ours; the outcome differs on '
            f'{int(((ours == labels) != (theirs == labels)).sum())}'
        )
