"""Replay and the user's trainer on CUDA. Nothing is downloaded."""

import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from photos import write_photos
from training_script import write_project

import unshortcut
from unshortcut.models.hardware import repeatable
from unshortcut.models.torch_flags import current_flags

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")
DEVICE = "cuda"

FUNCTIONS = """
flags = []

def reads_flags(rows, seed):
    flags.append((torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32))
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        return train(rows, seed)

def times_kernels(rows, seed):
    torch.backends.cudnn.benchmark = True
    return train(rows, seed)
"""
REPLAY = f"""
import json, unshortcut
audit = unshortcut.audit("v2", "data.csv", replay=True, trainer="gpu_script:times_kernels", device="{DEVICE}")
print(json.dumps(audit["replay"]))
"""
REQUEST = {"forget": "owner=acme", "max_loss": 100, "device": DEVICE}


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    rows = write_photos(tmp_path / "data", 16)
    rows.loc[39:, "split"] = "test"
    rows.to_csv("data.csv", index=False)
    return rows


@pytest.fixture
def script(rows, tmp_path):
    """The user's module. It has trained `best.pt`."""
    write_project(tmp_path, "gpu_script", rows, FUNCTIONS, DEVICE)
    return sys.modules["gpu_script"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attentions_gradient_has_the_same_bits_on_every_run(dtype):
    """The fused kernels split a long sequence, and add the parts in any order."""

    def gradient():
        with repeatable(0, torch.device(DEVICE)):
            inputs = torch.randn(3, 2, 4, 2048, 64, device=DEVICE, dtype=dtype, requires_grad=True)
            F.scaled_dot_product_attention(*inputs).square().sum().backward()
            return inputs.grad

    first = gradient()
    assert first.any() and all(torch.equal(first, gradient()) for _ in range(3))


def test_a_transformer_replays_bit_for_bit(rows):
    unshortcut.train("data.csv", arch="test_vit", pretrained=False, size=320, epochs=4, out="model", device=DEVICE)
    result = unshortcut.forget("model", "data.csv", method="retrain", out="v2", **REQUEST)
    replay = unshortcut.audit("v2", "data.csv", replay=True, device=DEVICE)["replay"]
    assert result.record["exact"] and (replay["matches"], replay["distance"]) == (True, 0)


def test_a_trainer_reads_the_callers_precision_flags(script):
    before = current_flags()
    expected = (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)
    assert unshortcut.forget("best.pt", "data.csv", trainer="gpu_script:reads_flags", **REQUEST).record["exact"]
    assert set(script.flags) == {expected} and current_flags() == before


def test_a_trainer_that_resumes_is_not_exact(script):
    record = unshortcut.forget("best.pt", "data.csv", trainer="gpu_script:resumes", **REQUEST).record
    assert not record["exact"] and "original's weights" in " ".join(record["missed"])


def test_a_trainer_that_times_its_kernels_is_not_called_a_forgery(script):
    result = unshortcut.forget("best.pt", "data.csv", trainer="gpu_script:times_kernels", out="v2", **REQUEST)
    assert result.record["exact"] and not torch.backends.cudnn.benchmark
    # cuDNN keeps its choice of kernels until the process ends.
    done = subprocess.run([sys.executable, "-c", REPLAY], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["matches"] in (True, None)
