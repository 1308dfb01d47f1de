"""Private computation by splintering, in JAX.

The names in `api` load on first use, so that commands which need no JAX start at once.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from splinterjax import audit as audit
    from splinterjax import published as published
    from splinterjax.api import *  # noqa: F403

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _importlib.import_module("importlib.metadata").version(__name__)
        if name in ("audit", "published"):
            return _importlib.import_module(f"splinterjax.{name}")
        api = _importlib.import_module("splinterjax.api")
        globals().update({each: getattr(api, each) for each in (*api.__all__, "__all__")})
        if name not in globals():
            raise AttributeError(f"module 'splinterjax' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__", "audit", "published"]
