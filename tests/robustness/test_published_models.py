"""Other people's robust models, against AutoAttack's results and against proved bounds."""

import pytest

from fgreg_plugin import evaluate_robustness
from tools.benchmarks.attack_models import load_published

from ..helpers import SHARED_DATA, Mapped

MODEL_DIRECTORY = SHARED_DATA / 'robust_models'
pytestmark = pytest.mark.skipif(not MODEL_DIRECTORY.is_dir(), reason='needs the published models')


@pytest.mark.parametrize(
    ('name', 'lower_bound', 'upper_bound'),
    [('mnist_wong', 0, 79.7), ('mnist_cnn_a_adv', 76.0, 76.5), ('cifar_cnn_a_adv', 48.5, 50.0)],
)
def test_accuracy_lies_within_known_bounds(name, lower_bound, upper_bound):
    model, images, labels, eps = load_published(name, MODEL_DIRECTORY)
    report = evaluate_robustness(model, images, labels, eps=eps)
    assert lower_bound <= report.robust_accuracy <= upper_bound
    assert report.trusted


def test_rounding_does_not_raise_accuracy():
    model, images, labels, _ = load_published('mnist_cnn_a_adv', MODEL_DIRECTORY)
    rounded_model = Mapped(model, lambda x: (255 * x).round() / 255)
    report = evaluate_robustness(rounded_model, images, labels, eps=0.36, checks=False)
    assert report.robust_accuracy <= 2.5 + 3
