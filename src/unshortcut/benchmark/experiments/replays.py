"""An exact result, which must replay, and forgeries that carry its record, which must not."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unshortcut import records
from unshortcut.api.audit import audit
from unshortcut.api.forget import forget
from unshortcut.benchmark.output.columns import COLUMNS
from unshortcut.benchmark.study import Line, Run

TABLE = ("Exact results, which must replay, and forged ones, which must not", {"verdict": COLUMNS["verdict"]})
# By row, the share of the original's weights that is mixed into the exact result's.
MIXED_IN = {"exact": 0.0, "forged, with 1% of the original": 0.01, "forged, with the original's parameters": 1.0}


def replays(run: Run, title: str, original: Path, data: Path, **removal: Any) -> Iterator[Line]:
    def measure() -> dict[str, Any]:
        # Without a base, the default learns from the original's answers, and is not exact.
        method = None if records.read(original)["recipe"]["pretrained"] else "retrain"
        exact = forget(original, data, **removal, method=method, seed=run.seeds[0], device=run.device).model
        before, found = run.session(data).open(original).model.module, {}
        for row, share in MIXED_IN.items():
            module = copy.deepcopy(exact)
            for ours, theirs in zip(module.parameters(), before.parameters(), strict=True):
                ours.data.lerp_(theirs.data, share)
            audited = audit(module, data, replay=True, access="outputs", device=run.device)
            found[row] = {"verdict": audited["verdict"], **audited["replay"]}
        return found

    for row, values in run.kept(f"{title}-replays", measure).items():
        yield Line("replays", f"{title}: {row}", run.seeds[0], values)
