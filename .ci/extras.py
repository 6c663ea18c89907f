"""Check that the plain install, and each extra, is enough by itself: the `test` extra would hide a missing package.

Nothing is installed. Each check runs with links to only those installed packages that its requirements reach.
"""

import importlib
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {name: needs for name, needs in PROJECT["optional-dependencies"].items() if name not in ("test", "lint")}


def reached(requirements, extra="", seen=None):
    """The distributions, each with an extra, that pip would install for these requirements."""
    seen = set() if seen is None else seen
    for each in map(Requirement, requirements):
        if each.marker is None or each.marker.evaluate({"extra": extra}):
            for key in {(each.name, wanted) for wanted in ("", *each.extras)} - seen:
                seen.add(key)
                reached(distribution(each.name).requires or [], key[1], seen)
    return seen


def link(requirements, folder):
    folder.mkdir()
    for installed in map(distribution, {name for name, _ in reached(requirements)}):
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(installed.locate_file(top))


def audit(model, data="images", **flags):
    import unshortcut

    assert unshortcut.audit(model, data, **flags)["models"]["model"]["accuracy"] is not None


def plain():
    from PIL import Image

    import unshortcut

    for module in pkgutil.walk_packages(unshortcut.__path__, "unshortcut."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    for label in ("red", "blue"):
        Path("images", label).mkdir(parents=True)
        for size in range(16, 20):
            Image.new("RGB", (size, size), label).save(f"images/{label}/{size}.png")
    unshortcut.train("images", arch="test_resnet", size=16, pretrained=False, epochs=1, out="model")
    audit("model", out="report")


def save_vit(folder):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=16, patch_size=8, id2label={0: "red", 1: "blue"}, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return transformers.AutoModelForImageClassification.from_pretrained(folder)


def transformers():
    save_vit("vit")
    audit("vit")
    # SigLIP's tokenizer needs these.
    importlib.import_module("sentencepiece"), importlib.import_module("google.protobuf")


def lora():
    import peft

    peft.get_peft_model(save_vit("base"), peft.LoraConfig(target_modules=["classifier"])).save_pretrained("adapter")
    audit("adapter", labels=["red", "blue"])


def onnx():
    import torch

    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 2))
    torch.onnx.export(module, (torch.zeros(1, 3, 16, 16),), "model.onnx", dynamo=False)
    audit("model.onnx", labels=["red", "blue"])


def parquet():
    import datasets

    files = sorted(Path("images").glob("*/*.png"))
    rows = {"image": [{"bytes": file.read_bytes()} for file in files], "label": [file.parent.name for file in files]}
    datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image()).to_parquet("shards/test.parquet")
    audit("model", "shards")


def ray():
    import ray

    ray.remote(audit)


def with_packages(name):
    sys.path.append(str(Path("site-packages", name).absolute()))
    importlib.invalidate_caches()
    globals()[name]()


def check():
    """Forked after the plain check, so that torch and the project are imported once."""
    plain()
    failed = []
    for name in EXTRAS:
        process = multiprocessing.get_context("fork").Process(target=with_packages, args=[name])
        process.start()
        process.join()
        failed += [name] * bool(process.exitcode)
    sys.exit(f"Not enough by itself: {', '.join(failed)}" if failed else print("Each extra is enough by itself."))


def main():
    with TemporaryDirectory() as folder:
        # dill tells libraries from scripts by this name.
        packages = Path(folder, "site-packages")
        packages.mkdir()
        for name, needs in {"plain": PROJECT["dependencies"], **EXTRAS}.items():
            link(needs, packages / name)
        settings = {"PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{packages / 'plain'}", "PYTHONWARNINGS": "ignore"}
        settings |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        # -S hides the environment's own packages.
        command = [sys.executable, "-S", Path(__file__).resolve()]
        sys.exit(subprocess.run(command, cwd=folder, env=os.environ | settings).returncode)


if __name__ == "__main__":
    check() if sys.flags.no_site else main()
