"""The data and recipe of the suite's shared models, and ways to do costly, deterministic work only once."""

import copy
import os

from filelock import FileLock

from unshortcut.pipeline.recipes import TINY_RECIPE

CLASSES = ("t-shirt", "trouser", "pullover", "coat")
RECIPE = dict(TINY_RECIPE)


def built_once(tmp_path_factory, name, build):
    """The folder that `build(folder)` fills, in whichever xdist worker asks first. Tests must not write to it."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / f"shared-{name}"
    with FileLock(folder.with_suffix(".lock")):
        if not (done := folder.with_suffix(".done")).exists():
            folder.mkdir(exist_ok=True)
            build(folder)
            done.touch()
    return folder


def memoised(function, key):
    """`function`, run once for each `key(*arguments)`. The key must hold all that the result depends on."""
    results = {}

    def call(*arguments):
        if (name := key(*arguments)) not in results:
            results[name] = function(*arguments)
        return copy.deepcopy(results[name])

    return call
