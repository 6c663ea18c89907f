"""The attacks on outputs, for a method that must check itself where no retrained model can exist."""

import torch
from torch import Tensor, nn

from unshortcut.auditing.classes.evidence import Panel
from unshortcut.auditing.classes.recovery import recover
from unshortcut.auditing.classes.verdict import verdicts
from unshortcut.auditing.subject import Subject
from unshortcut.datasets.images import Images
from unshortcut.models.classifier import Classifier
from unshortcut.records import Record

# Bounds the images that go through each model.
OF_CLASS, OF_OTHERS = 120, 400


class _WithoutClasses(nn.Module):
    """A proxy for a retrained model: the original, with the other logits' mean in place of these classes'."""

    def __init__(self, original: Classifier, classes: list[int]) -> None:
        super().__init__()
        self._original = original
        self.is_forgotten = nn.Buffer(torch.isin(torch.arange(original.class_count), torch.tensor(classes)))

    def forward(self, inputs: Tensor) -> Tensor:
        logits = self._original(inputs).logits
        return logits.where(~self.is_forgotten, logits[:, ~self.is_forgotten].mean(1, keepdim=True))


def recovered_from_outputs(
    model: Classifier,
    original: Classifier,
    forget: Images,
    retain: Images,
    classes: list[int],
    forgotten: list[int],
    seed: int,
) -> list[str]:
    """A sentence for each of `classes` that the audit's test on outputs calls hidden, against a stand-in reference.

    `forgotten` are all the classes that the model should not know. Without `retain`, no attack can run.
    """
    generator = torch.Generator().manual_seed(seed)
    images = forget.sample_each(forget.labels, OF_CLASS, generator) + retain.sample(OF_OTHERS, generator)
    stand_in = Classifier(_WithoutClasses(original, sorted({*classes, *forgotten})), model.example)
    earlier = [index for index in forgotten if index not in classes]
    ours, before, reference = (
        recover(Subject(each, images, images[:0], classes, earlier, [], Record(), seed), "outputs").evidence
        for each in (model, original, stand_in)
    )
    found = verdicts(Panel(ours, before, [reference]), "outputs")["by_class"]
    return [
        f"Someone who can query the model can still find {name!r}. {each['reason']}"
        for name, each in found.items()
        if each["verdict"] == "hidden"
    ]
