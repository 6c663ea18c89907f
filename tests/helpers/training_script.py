"""A user's training script, as text, and the checkpoint that it saves."""

import torch
from photos import COLOURS

from unshortcut.user.code import load

_SCRIPT = """
import numpy, pandas, timm, torch
from PIL import Image

seen = []

def train(rows, seed):
    seen.append(sorted(rows.file_name))
    pixels = numpy.stack([Image.open(name).resize((32, 32)) for name in rows.file_name])
    inputs = torch.tensor(pixels, device="{device}").permute(0, 3, 1, 2) / 127.5 - 1
    targets = torch.tensor(rows.target.to_list(), device="{device}")
    model = timm.create_model("test_resnet", num_classes=3).to("{device}")
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(12):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return model

def resumes(rows, seed):
    model = train(rows[:4], seed)
    model.load_state_dict(torch.load("best.pt")["model"])
    return model
"""


def write_project(folder, module, rows, more, device="cpu"):
    """Write the script with `more` functions, `data.csv`, and the `best.pt` that its `train` gives."""
    (folder / f"{module}.py").write_text(_SCRIPT.format(device=device) + more)
    rows.to_csv(folder / "data.csv", index=False)
    train = rows.query("split == 'train'")
    torch.manual_seed(0)
    model = load(f"{module}:train", folder).function(train.assign(target=[*map(list(COLOURS).index, train.label)]), 0)
    described = {"classes": list(COLOURS), "arch": "test_resnet", "img_size": 32}
    torch.save({"model": model.cpu().state_dict(), **described}, folder / "best.pt")
