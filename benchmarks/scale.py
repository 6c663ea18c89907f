"""`audit` and `debias` at one and ten times the images: python benchmarks/scale.py MODEL DATA CLASS ATTRIBUTE"""

import tempfile
from pathlib import Path

import typer
from measure import hardware, isolated, repeated

from unshortcut import audit, debias


def run_audit(model: str, data: str, name: str, attribute: str) -> None:
    audit(model, data, name, attributes=attribute)


def run_debias(model: str, data: str, name: str, attribute: str) -> None:
    debias(model, data, attribute)


def main(model: str, data: str, name: str, attribute: str) -> None:
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        larger = repeated(data, 10, Path(folder))
        for verb, work in (("audit", run_audit), ("debias", run_debias)):
            (seconds, peak), (more_seconds, more_peak) = (
                isolated(work, model, each, name, attribute) for each in (data, larger)
            )
            print(
                f"{verb}: {seconds:.1f} s and {peak:.0f} MiB. At ten times the images, "
                f"{more_seconds / seconds:.1f} times the time and {more_peak / peak:.2f} times the memory.",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
