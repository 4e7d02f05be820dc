"""Finds the user's agent from `module:name` or `file.py:name`."""

import inspect
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from .._offload import maybe_await
from .._vocabulary.errors import UsageError


def load_target(target: str) -> Any:
    """Call it outside Trio, as the module may run a loop of its own while it is imported."""
    module, colon, name = target.rpartition(":")
    if not (module and colon and name) or (module[0] == "." and not module.endswith(".py")):
        raise UsageError(f"name the agent as module:name, such as trips:agent, not {target!r}")
    folder = Path.cwd()
    if module.endswith(".py"):
        file = Path(module)
        folder, module = file.resolve().parent, file.stem
        if not file.is_file():
            raise UsageError(f"there is no file {file}")
        taken = getattr(sys.modules.get(module), "__file__", None)
        if "." in module or (module in sys.modules and taken != str(folder / file.name)):
            raise UsageError(f"Python cannot import {file} under the name {module!r}; rename it")
    sys.path.insert(0, str(folder))
    try:
        loaded = import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # It is the module's own import that failed, and the traceback shows where.
        raise UsageError(f"there is no module {module!r} in {folder}, or installed") from None
    try:
        return attrgetter(name)(loaded)
    except AttributeError:
        raise UsageError(f"module {module!r} has no {name!r}") from None


@asynccontextmanager
async def opened_target(found: Any) -> AsyncIterator[Any]:
    """What `load_target` found or, if that is a function or a context manager, what it gives."""
    async with AsyncExitStack() as stack:
        if inspect.isroutine(found):
            found = await maybe_await(found())
        if isinstance(found, AbstractAsyncContextManager):
            found = await stack.enter_async_context(found)
        yield found
