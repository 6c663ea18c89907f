"""Forgetting methods beside retraining, in one run: python benchmarks/speed.py MODEL DATA CLASS

MODEL is a timm folder. Each method runs at DATA's size and with ten times the retain images.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import plain_loops
import typer
from measure import hardware, isolated, repeated

from unshortcut import forget, methods


def method_seconds(model: str, data: str, name: str, method: str, **options: Any) -> float:
    return forget(model, data, name, method=method, options=options).record["seconds"]


def main(
    model: str,
    data: str,
    name: str,
    only: Annotated[list[str] | None, typer.Option(help="Time these methods instead of all.")] = None,
    steps: Annotated[int, typer.Option(help="Steps in the comparison with plain loops. 0 skips it.")] = 40,
) -> None:
    retraining, peak = isolated(method_seconds, model, data, name, "retrain")
    print(f"{hardware()}\nretrain: {retraining:.1f} s, {peak:.0f} MiB", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "unshortcut", "forget", model, data, "--class", name, "--out", f"{folder}/out"]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        print(f"The whole default command: {(time.perf_counter() - start) / retraining:.2f} of retraining", flush=True)
        larger = repeated(data, 10, Path(folder), except_label=name)
        every = [each["name"] for each in methods() if "forget" in each["jobs"] and each["name"] != "retrain"]
        for method in only or every:
            (seconds, peak), (more_seconds, more_peak) = (
                isolated(method_seconds, model, each, name, method) for each in (data, larger)
            )
            print(
                f"{method}: {seconds / retraining:.3f} of retraining, {peak:.0f} MiB. "
                f"With ten times the retain images, {more_seconds / seconds:.2f} times the time "
                f"and {more_peak / peak:.2f} times the memory.",
                flush=True,
            )
    for method in ("neggrad", "salun", "scrub") if steps else ():
        ours, _ = isolated(method_seconds, model, data, name, method, lr=plain_loops.RATE, steps=steps)
        theirs, _ = isolated(plain_loops.run, method, model, data, name, steps)
        print(f"{method}, {steps} steps: {theirs / ours:.2f} times as fast as a plain loop", flush=True)


if __name__ == "__main__":
    typer.run(main)
