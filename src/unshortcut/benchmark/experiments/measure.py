"""One cell's work: make its model with the ordinary verbs, and audit it once."""

import time
import traceback
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from unshortcut import records
from unshortcut.api.debias import debias
from unshortcut.api.forget import forget
from unshortcut.api.references import base_of
from unshortcut.api.result import Result
from unshortcut.api.session import Session, as_names
from unshortcut.api.subjects import ScoredRows
from unshortcut.api.train import train
from unshortcut.auditing.classes.recovery import recover
from unshortcut.auditing.diagnosis.attribute import attribute_probe
from unshortcut.auditing.figures import model_figures
from unshortcut.auditing.subject import Subject
from unshortcut.benchmark.experiments import paper_measures
from unshortcut.benchmark.experiments.cells import Cell
from unshortcut.benchmark.folder import Folder
from unshortcut.benchmark.suite import ORIGINAL, Dataset, Suite
from unshortcut.caveats import Notes
from unshortcut.datasets.filters import parse_filter
from unshortcut.errors import InputError, first_line
from unshortcut.metrics.estimates import with_intervals
from unshortcut.models.hardware import has_bfloat16, repeatable
from unshortcut.models.loading import ModelHints, load_model


@dataclass(frozen=True)
class Task:
    """All that a worker needs. It reads the manifest and the original from the run's folder."""

    suite: Suite
    cell: Cell
    folder: Folder
    device: str
    # Pictures are drawn for the first seed only.
    is_pictured: bool

    @property
    def dataset(self) -> Dataset:
        return self.suite.datasets[self.cell.dataset]


class Measured(NamedTuple):
    content: dict[str, Any]
    maps: dict[str, np.ndarray]


def measure(task: Task) -> Measured:
    try:
        return _measure(task)
    except Exception as error:  # Whatever one cell does wrong, the run reports it and goes on.
        return failure(error)


def failure(error: BaseException) -> Measured:
    if isinstance(error, InputError):
        return Measured({"status": "failed", "error": str(error)}, {})
    content = {"status": "failed", "error": f"{type(error).__name__}: {first_line(error)}."}
    return Measured(content | {"traceback": "".join(traceback.format_exception(error))}, {})


def _measure(task: Task) -> Measured:
    cell, dataset = task.cell, task.dataset
    _warm_up(task.device, any(variant.method == "lora" for variant in task.suite.variants.values()))
    result = _train(task) if cell.row == ORIGINAL else _unlearn(task)
    start = time.perf_counter()
    stored_data = task.folder.load_data(dataset.name) or {}
    session = _session(task.folder.manifest(dataset.name), stored_data["hash"], task.device)
    conditions = parse_filter(dataset.forget) if dataset.forget else None
    with repeatable(cell.seed, session.device):
        stored = load_model(task.folder.model(cell), ModelHints(), session.notes)
        if result:
            stored = replace(stored, module=result.model, record=result.record)
        is_swept = task.suite.is_swept(cell.row)
        columns = [] if is_swept else session.listing.attribute_columns(dataset.attributes)
        joined = {"model": session.join(stored)}
        rows = ScoredRows(session, joined["model"], as_names(dataset.target), columns, cell.seed)
        subject, evidence = rows.subject(joined["model"]), {}
        figures = model_figures(subject, conditions)
        if subject.classes and not is_swept:
            recovery = recover(subject, "weights")
            figures["recovery"], evidence["evidence"] = recovery.figures, asdict(recovery.evidence)
        if subject.classes and cell.row == ORIGINAL and (base := base_of(session, joined, None)):
            evidence["base_evidence"] = asdict(recover(rows.subject(base), "weights").evidence)
        if columns:
            probed = with_intervals(attribute_probe=attribute_probe(subject))
            figures |= probed | {"intervals": figures["intervals"] | probed["intervals"]}
        studied = _studies(task, subject)
        is_pictured = task.is_pictured and "grad-cam" in task.suite.figures and not is_swept
        maps = paper_measures.attention(subject, conditions) if is_pictured else {}
    record = {key: value for key, value in stored.record.items() if key != "curves"}
    content: dict[str, Any] = {"status": "done", "record": record, "figures": figures, "studies": studied} | evidence
    content |= {"class_count": len(subject.test.labels.unique()), "measuring_seconds": time.perf_counter() - start}
    # A value that JSON cannot hold must fail here, as this cell's error.
    records.to_json(content)
    return Measured(content, maps)


def _train(task: Task) -> Result | None:
    """None when a run that was killed later in this cell has left the model."""
    cell, out = task.cell, task.folder.model(task.cell)
    if out.exists():
        return None
    manifest, dataset = task.folder.manifest(cell.dataset), task.dataset
    return train(manifest, out=out, attributes=dataset.attributes, seed=cell.seed, device=task.device, **dataset.train)


def _unlearn(task: Task) -> Result:
    cell, dataset, variant = task.cell, task.dataset, task.suite.variants[task.cell.row]
    original, manifest = task.folder.model(cell), task.folder.manifest(cell.dataset)
    if not original.exists():
        raise InputError("The original model could not be trained.")
    common: dict[str, Any] = {"method": variant.method, "options": variant.options}
    common |= {"seed": cell.seed, "device": task.device}
    if dataset.target:
        return forget(original, manifest, dataset.target, **common)
    return debias(original, manifest, dataset.attributes, forget=dataset.forget, **common)


def _studies(task: Task, subject: Subject) -> dict[str, Any]:
    """What the CUPID paper's figures need beyond an audit."""
    wanted = set(task.suite.figures)
    studied: dict[str, Any] = {}
    if not (subject.classes and subject.attributes):
        return {}
    if task.cell.row == ORIGINAL and wanted & {"shortcut", "partition"}:
        studied |= {
            "learning": paper_measures.learning(subject),
            "sharpness": paper_measures.sharpness_by_side(subject),
        }
    if task.cell.row == "neggrad" and "shortcut" in wanted:
        original = load_model(task.folder.model(task.cell), ModelHints(), Notes())
        studied["ascent"] = paper_measures.ascent(subject, original.module)
    return studied


@lru_cache(maxsize=1)
def _session(manifest: Path, data_hash: str, device: str) -> Session:
    """Audits of one dataset share its decoded images. Methods do not, since decoding is part of their time."""
    return Session(manifest, {"device": device}, reads_test=True)


@cache
def _warm_up(device: str, needs_peft: bool) -> None:
    """Pay for late imports and the device's start now, or the first method in each process would."""
    import_module("sklearn.linear_model")
    if needs_peft and find_spec("peft"):
        import_module("peft")
    with repeatable(0, torch.device(device)):
        layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Linear(6, 2))
        optimizer = torch.optim.AdamW(layers.to(device).parameters(), fused=True)
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=has_bfloat16(torch.device(device))):
            layers(torch.ones(2, 3, 8, 8, device=device)).sum().backward()
        optimizer.step()
