"""The embedded, coloured subset of Fashion-MNIST."""

from dataclasses import dataclass

import pandas as pd

from unshortcut.datasets.fashion import CLASSES, write_fashion
from unshortcut.datasets.releases.release import Build, Release, ReleaseOptions, conflicting_share
from unshortcut.options import bounded


@dataclass(frozen=True)
class FashionOptions(ReleaseOptions):
    # Below this, a class has too few validation images for both kinds.
    share: float = bounded(1.0, least=0.03, most=1)
    ratio: str = "95:5"
    # How many of the ten, in Fashion-MNIST's order.
    classes: int = bounded(len(CLASSES), least=2, most=len(CLASSES))


def _rows(build: Build, options: FashionOptions) -> pd.DataFrame:
    manifest = write_fashion(
        build.folder,
        CLASSES[: options.classes],
        conflicting=conflicting_share(options.ratio),
        share=options.share,
        seed=int(build.random.integers(2**32)),
    )
    return pd.read_csv(manifest)


RELEASE = Release("fashion", "colour", FashionOptions, _rows, markers=())
