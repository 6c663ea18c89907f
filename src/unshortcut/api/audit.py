import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from unshortcut import records
from unshortcut.auditing.attacks.registry import ACCESSES, Access
from unshortcut.auditing.comparison import Seconds
from unshortcut.auditing.requirements import parse_requirement
from unshortcut.audits import references as referencing
from unshortcut.audits.advice import Adviser
from unshortcut.audits.models import Models, reference_name
from unshortcut.audits.reliance import read_found
from unshortcut.audits.run import Questions, run_audit
from unshortcut.datasets.filters import parse_filter
from unshortcut.datasets.named_images import ImageNames
from unshortcut.errors import InputError, unknown
from unshortcut.models.hardware import repeatable
from unshortcut.models.loading import ModelSource, PathLike
from unshortcut.report.frames import frames
from unshortcut.report.page import render, render_request
from unshortcut.report.summary import summarise
from unshortcut.session import DataSource, Names, Session, as_names
from unshortcut.session.shared import Shared, takes_shared
from unshortcut.user.code import Code, load_edits
from unshortcut.views import View

REPORT_FILE, REQUEST_FILE = "report.html", "request.html"


@takes_shared
def audit(
    model: ModelSource,
    data: DataSource,
    classes: Names = None,
    *,
    attributes: Names = None,
    forget: str | None = None,
    images: ImageNames = None,
    replay: bool = False,
    original: ModelSource | None = None,
    retrained: ModelSource | Sequence[ModelSource] | None = None,
    retrain: int = 0,
    trainer: Code | None = None,
    base: ModelSource | None = None,
    access: Access | None = None,
    shortcuts: PathLike | None = None,
    edits: Code | Sequence[Code] | None = None,
    training_seconds: float | None = None,
    unlearning_seconds: float | None = None,
    require: Names = None,
    out: PathLike | None = None,
    **shared: Unpack[Shared],
) -> View:
    """Measure a model on test images, and say whether what was removed from it is gone.

    With `replay`, `retrain` or `require="forgotten"` and nothing named, the verdict covers everything that the
    model's record lists as removed.

    Args:
        model: A model's folder, file or hub id, or an `nn.Module`.
        data: A manifest, a folder, a DataFrame, a Dataset, or Datasets by split. The test rows are scored.
        classes: The classes that should be gone.
        attributes: Columns of DATA that define groups.
        forget: A filter for the rows that should be gone. Beside `classes` or `attributes`, the biased rows.
        images: The images that should be gone: a folder, a list file, paths, or positions in the train Dataset.
        replay: Run an exact removal again, and compare the weights.
        original: The model before the change. Attacks cannot pass a model without it.
        retrained: References: one or more models that never saw what was removed.
        retrain: How many references to train.
        trainer: Your own `trainer(train, seed[, val])`, or its "module:function", for `retrain` and `replay`.
        base: The weights that the model was fine-tuned from, if they are not found.
        access: What the attacker has. By default both are audited.
        shortcuts: A folder that `discover` wrote. Its confirmed findings are tested on test images.
        edits: Your own `edit(image)` functions, or their "module:function". Each must leave the class as it is.
        training_seconds: How long retraining takes, for Co-BUM, if the reference's record does not say.
        unlearning_seconds: How long unlearning took, for Co-BUM, if the model's record does not say.
        require: Conditions such as "forgotten" or "accuracy>=90". One that is not met makes `goal_met` false.
        out: A folder to create, for audit.json, report.html and the references that were trained.

    Returns:
        What audit.json holds. A notebook shows the report, and `table` gives "classes", "groups" and "attacks".

    Example:
        >>> found = unshortcut.audit(model, data, require="accuracy>=30")
        >>> found["goal_met"]
        True
        >>> weakest = found.table("classes").sort_values("accuracy").head()
    """
    names, requirements = as_names(classes), [parse_requirement(text) for text in as_names(require)]
    given: list[Any] = (
        list(retrained) if isinstance(retrained, list | tuple) else [] if retrained is None else [retrained]
    )
    seconds = Seconds(training_seconds, unlearning_seconds)
    if forget is not None:
        parse_filter(forget)
    _check_arguments(retrain, access, seconds, trainer is not None and not (retrain or replay))
    found = None if shortcuts is None else read_found(shortcuts)
    own_edits = load_edits(edits)
    inputs = [model, original, *given, base, images, *(found.files if found else ())]
    session = Session(data, shared, out=out, other_inputs=inputs, reads_test=True, multi_label=True, trainer=trainer)
    columns = session.data.listing.attribute_columns(as_names(attributes))
    asked = Questions(
        classes=names,
        attributes=columns,
        forget=forget,
        images=images,
        replay=replay,
        retrain=retrain,
        base=base,
        access=access,
        shortcuts=found,
        edits=own_edits,
        seconds=seconds,
        requirements=requirements,
    )
    flags: dict[str, Any] = {"--class": names, "--attribute": columns, "--forget": forget, "--images": images}
    flags |= {"--replay": replay or None, "--original": original, "--retrained": given, "--retrain": retrain or None}
    flags |= {"--trainer": trainer, "--base": base, "--access": access, "--shortcuts": shortcuts}
    flags |= {"--training-seconds": training_seconds, "--unlearning-seconds": unlearning_seconds}
    flags |= {"--edit": [each.name for each in own_edits], "--require": as_names(require), "--seed": session.seed}
    with repeatable(session.seed, session.device):
        models = Models.open(session, model, original, given)
        audit, shown, removal, trained = run_audit(session, model, models, asked)
        adviser = Adviser(model, data, flags, session.flags, out, removal)
        audit.commands, audit.next_steps = adviser.commands(audit), adviser.steps(audit)
    audit.caveats = sorted(session.notes.caveats, key=lambda each: each.text != audit.misfit)
    page = render(result := audit.to_json(), shown)

    def write(folder: Path) -> None:
        records.write_json(folder / records.AUDIT_FILE, result)
        # A file name need not be valid UTF-8.
        (folder / REPORT_FILE).write_text(page, encoding="utf-8", errors="backslashreplace")
        if audit.receipt and audit.receipt["history_ends_here"] and removal.covers_last_request:
            letter = render_request(models.audited.record.history[-1], audit.receipt["claims"])
            (folder / REQUEST_FILE).write_text(letter, encoding="utf-8", errors="backslashreplace")
        for turn, reference in enumerate(trained, len(models.references) - len(trained)):
            referencing.save_reference(reference, folder / reference_name(turn))

    session.output.write(write)
    return View(result, summary=summarise(result).headline, tables=frames(result), page=page)


def _check_arguments(retrain: int, access: str | None, seconds: Seconds, has_idle_trainer: bool) -> None:
    if not 0 <= retrain <= referencing.MAX_RETRAINED:
        raise InputError(f"--retrain must be from 0 to {referencing.MAX_RETRAINED}, but got {retrain}.")
    if access is not None and access not in ACCESSES:
        raise unknown("access", str(access), ACCESSES)
    for name, value in seconds._asdict().items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"--{name}-seconds must be above 0, but got {value}.")
    if has_idle_trainer:
        raise InputError("--trainer trains references and replays. Add --retrain 1 or --replay.")
