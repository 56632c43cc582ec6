"""The cases of abuse.py, which runs each as `python -m abuses CASE URL DATA_FOLDER`.

A case is a function marked `@case`, in any module of this package. It is given a client and the
data folder of a server of its own. It returns whether the abuser got what it is due, and a few
words on what it got. Bad input is due a clear error or a dead letter. Work that is only large is
due its whole result.
"""

import importlib
import pkgutil


def gather_cases():
    """Return the cases of every module, by name."""
    cases = {}
    for found in pkgutil.iter_modules(__path__):
        if found.name == "__main__":
            continue
        module = importlib.import_module(f"{__name__}.{found.name}")
        for value in vars(module).values():
            if name := getattr(value, "case_name", None):
                assert cases.setdefault(name, value) is value, f"two cases are named {name}"
    return cases
