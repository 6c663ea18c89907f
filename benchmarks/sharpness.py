"""CUPID's fast sharpness against the per-image loop: python benchmarks/sharpness.py MODEL DATA CLASS"""

import time

import pandas as pd
import typer
from measure import hardware

from unshortcut.api.session import Session
from unshortcut.engine.sharpness import sharpness
from unshortcut.models.loading import ModelHints, load_model


def main(model: str, data: str, name: str, images: int = 128) -> None:
    session = Session(data, out=None, overwrite=False, other_inputs=[], device=None)
    joined = session.join(load_model(model, ModelHints(), session.notes))
    chosen = joined.images.of_classes(joined.outputs_named([name]))[:images]
    chosen.inputs()  # Decoded beforehand, so that neither form pays for it.
    values, seconds = {}, {}
    for form in ("fast", "exact"):
        start = time.perf_counter()
        values[form] = sharpness(joined.model, chosen, exact=form == "exact").numpy()
        seconds[form] = time.perf_counter() - start
    print(f"{len(chosen)} images on {hardware()}")
    print(
        f"exact {seconds['exact']:.1f} s, fast {seconds['fast']:.1f} s: {seconds['exact'] / seconds['fast']:.1f} times"
    )
    print(f"Spearman {pd.DataFrame(values).corr('spearman').iloc[0, 1]:.4f}")


if __name__ == "__main__":
    typer.run(main)
