"""Importing the service that `module:attr` names."""

import importlib
import sys
from pathlib import Path

from headrace.language import UsageError
from headrace_broker.kit.service import Service
from headrace_dscl.errors import suggest


def load_service(target: str) -> Service:
    """Import a service. A function becomes a service's one operation, and a class its factory."""
    module, _, attribute = target.rpartition(":")
    if not (module and attribute.isidentifier()):
        raise UsageError(
            f"{target!r} is not of the form module:attr, as model:service is for `service` in model.py"
        )
    here = str(Path.cwd())
    if here not in sys.path:
        sys.path.insert(0, here)
    module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    try:
        loaded = importlib.import_module(module)
    except Exception as error:
        raise UsageError(f"importing {module} raised {type(error).__name__}: {error}") from None
    found = getattr(loaded, attribute, None)
    if isinstance(found, Service):
        return found
    if not callable(found):
        public = sorted(
            name
            for name, value in vars(loaded).items()
            if isinstance(value, Service) or callable(value)
        )
        hint = suggest(attribute, public, f"it has {', '.join(public) or 'none'}")
        raise UsageError(f"{module} has no service or function {attribute!r}; {hint}")
    service = Service(module.rpartition(".")[2])
    if isinstance(found, type):
        service.factory(found)
    else:
        service.operations[attribute] = found
    return service
