"""One file per study: a benchmark that is a program, not a grid of methods. Importing the package registers all."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
