"""timm's optimizers, without the rest of timm, which needs torchvision."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

_PACKAGE = "timm_optim"


def timm_optimizer(name):
    """The module `timm.optim.<name>`, such as "lars" or "lamb"."""
    if _PACKAGE not in sys.modules:
        spec = find_spec("timm")
        if spec is None:
            raise ModuleNotFoundError("timm is missing. Run `pip install --no-deps timm`.", name="timm")
        # A bare package over that folder, so that relative imports work and no `__init__.py` runs.
        package = ModuleType(_PACKAGE)
        package.__path__ = [str(Path(spec.origin).parent / "optim")]
        sys.modules[_PACKAGE] = package
    return import_module(f"{_PACKAGE}.{name}")
