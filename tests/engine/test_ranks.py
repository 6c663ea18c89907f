"""Two processes under torchrun give what one gives. This file is also the script that torchrun runs."""

import copy
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from by_heart import DATA, REMOVED, trained
from safetensors.torch import load_file

import unshortcut
from unshortcut.cli.main import main
from unshortcut.engine import ranks

# Adam turns the rounding in a near-zero gradient into a full step, so plain steps show faults more clearly.
# An odd batch gives the ranks unequal shares, and CUPID's one causal image leaves a rank with none.
STEPS = {"lr": 1e-3, "steps": 3, "batch_size": 9, "optimizer": "sgd"}
METHODS = {
    "neggrad": STEPS,
    "salun": STEPS,
    "cupid": STEPS | {"k": 0.1, "lr": 1e-4},
    # The anchors' drift starts as pure rounding, and anchored always uses Adam.
    "anchored": {"steps": 3, "batch_size": 9, "hold": 0},
    "delete": {"depths": 1, "trials": 2, "max_steps": 6, "batch_size": 9, "optimizer": "sgd"},
}
TRAINING = {"arch": "test_resnet", "size": 32, "epochs": 1, "batch_size": 127, "pretrained": False, "augment": True}
ROUNDS = {"rounds": 2, "batch_size": 9, "share": 0.01}


def work(manifest, original, out):
    # bfloat16 rounds by the shape of the batch, far more than the faults that we look for.
    with mock.patch("unshortcut.models.classifier.has_bfloat16", return_value=False):
        unshortcut.train(manifest, out=out / "train", device="cpu", **TRAINING)
        for method, options in METHODS.items():
            unshortcut.forget(
                original, manifest, "coat", method=method, options=options, out=out / method, device="cpu"
            )
        unshortcut.forget(original, manifest, "coat", method="anchored", out=out / "defaults", device="cpu")
        # Without a base, each round draws noise. Dropout on unequal shares leaves each rank's global generator apart.
        refit = unshortcut.forget(
            torch.nn.Sequential(torch.nn.Dropout(0.1), trained(0)), DATA, images=REMOVED, options=ROUNDS, device="cpu"
        ).model
        if ranks.count() > 1:
            for tensor in refit.state_dict().values():
                assert torch.equal(ranks.from_rank_zero(tensor), tensor)
        unshortcut.audit(original, manifest, "coat", attributes="colour", out=out / "audit", device="cpu")


def check_batch_norm():
    """Exactly, with no optimizer between: shares of 3 and 2 images give the whole batch's gradient and statistics."""
    torch.manual_seed(0)
    whole = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3), torch.nn.Softplus())
    shared, inputs = copy.deepcopy(whole), torch.randn(5, 2, 2, 2)
    with ranks.SharedBatchStatistics():
        loss = shared(inputs.tensor_split(2)[int(os.environ["RANK"])]).sum()
    ours = ranks.add_up(list(torch.autograd.grad(loss, list(shared.parameters()))))
    torch.testing.assert_close(ours, list(torch.autograd.grad(whole(inputs).sum(), list(whole.parameters()))))
    torch.testing.assert_close(shared.state_dict(), whole.state_dict())


def torchrun(*arguments, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([*launcher, *arguments], env=os.environ | loopback | path, timeout=600, **options)


@pytest.fixture(scope="module")
def launched(manifest, original, tmp_path_factory):
    """One launch serves every test, since each process takes seconds to import torch. It ends with a missed goal."""
    folder = tmp_path_factory.mktemp("two")
    done = torchrun(__file__, manifest, original, folder, capture_output=True, text=True)
    assert (folder / "missed").exists(), done.stderr
    return folder, done


@pytest.fixture(scope="module")
def runs(manifest, original, launched, tmp_path_factory):
    work(manifest, original, one := tmp_path_factory.mktemp("one"))
    return one, launched[0] / "work"


def weights(folder, ending=""):
    tensors = load_file(folder / "model.safetensors")
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors) if name.endswith(ending)])


@pytest.mark.parametrize("method", METHODS)
def test_a_method_moves_the_weights_alike(runs, original, method):
    one, two = (weights(folder / method) - weights(original) for folder in runs)
    assert one.norm() > 0
    assert (one - two).norm() < 0.02 * one.norm()
    one, two = (unshortcut.read(folder / method)["options"] for folder in runs)
    assert (one["lr"], one["steps"]) == pytest.approx((two["lr"], two["steps"]), rel=0.01)


def test_anchored_with_its_defaults_does_as_well(runs):
    one, two = (unshortcut.read(folder / "defaults")["validation"] for folder in runs)
    for key in ("forget_accuracy", "retain_accuracy"):
        assert one[key] == pytest.approx(two[key], abs=5)


def test_training_gives_the_same_weights_statistics_and_curves(runs):
    one, two = (folder / "train" for folder in runs)
    # Three steps at 1e-3 move a weight by up to 2e-3.
    assert (weights(one) - weights(two)).abs().mean() < 1e-5
    for statistic in ("running_mean", "running_var"):
        assert (weights(one, statistic) - weights(two, statistic)).norm() < 2e-3 * weights(one, statistic).norm()
    for ours, theirs in zip(unshortcut.read(one)["curves"], unshortcut.read(two)["curves"], strict=True):
        assert ours["count"] == theirs["count"]
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-3)


def test_an_audit_gives_the_same_figures(runs):
    one, two = (unshortcut.read(folder / "audit")["models"]["model"] for folder in runs)
    assert one["groups"] == two["groups"]
    assert one["mia_auc"] == pytest.approx(two["mia_auc"], abs=0.002)
    for attack in ("rebias", "prototype", "probe", "relearn"):
        # One of the 50 test images may fall on the other side of a threshold.
        assert one["recovery"][attack] == pytest.approx(two["recovery"][attack], abs=2.01)


def test_the_output_is_written_once(runs):
    one, two = ({path.relative_to(folder) for path in folder.rglob("*")} for folder in runs)
    assert one == two


def test_a_missed_goal_is_said_once_and_is_never_status_0(launched):
    folder, done = launched
    assert done.returncode == 1 and re.search(r"exitcode\s*: 3", done.stderr)
    assert done.stderr.count("Goal not met") == 1
    assert json.loads(done.stdout)["missed"] == unshortcut.read(folder / "missed")["missed"] != []


def script(manifest, original, folder):
    work(manifest, original, folder / "work")
    assert ranks.count() == 2
    check_batch_norm()
    command = ["forget", original, manifest, "--class", "coat", "--out", folder / "missed", "--json"]
    command += ["--method", "neggrad", "--set", "steps=1", "--set", "lr=1e-9", "--device", "cpu"]
    sys.argv[1:] = map(str, command)
    main()


if __name__ == "__main__":
    script(*map(Path, sys.argv[1:]))
