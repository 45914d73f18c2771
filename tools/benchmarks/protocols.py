"""The paper's protocol beside the reliable one, with scaled logits as a control."""

from collections.abc import Iterator

from torch import Tensor, nn

from fgreg_plugin import evaluate_robustness

from .attack_speed import Case

EPS = 0.03
SCALES = (1, 4)
FIGURES = ('clean', 'paper-fgsm', 'paper-pgd', 'paper-jsma', 'paper-newtonfool', 'reliable')


class Scaled(nn.Module):
    def __init__(self, model: nn.Module, factor: float) -> None:
        super().__init__()
        self.model, self.factor = model, factor

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images) * self.factor


def compare_protocols(case: Case) -> Iterator[str]:
    for factor in SCALES if case.name == 'plain' else SCALES[:1]:
        model = Scaled(case.model, factor)
        report = evaluate_robustness(model, case.images, case.labels, eps=EPS, protocol='paper')
        figures = [f'{f.name} {f.accuracy:.1f}' for f in report.figures if f.name in FIGURES]
        rho = report.rho_adv.mean if report.rho_adv else None
        yield f'logits x{factor}: {", ".join(figures)}, rho_adv {rho:.4f}, flags {report.flagged}'
