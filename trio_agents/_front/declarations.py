"""What a service's method declares, and how its arguments become a call's input."""

import inspect
from collections.abc import Callable, Iterable
from datetime import date, time, timedelta
from typing import Annotated, Any, TypeVar, get_args, get_origin

from .._typing.inspection import is_union, resolve, signature_of
from .._typing.plain import to_plain
from .._vocabulary.errors import DefinitionError
from .._vocabulary.messages import InputPart, Media, UserMessage
from .._vocabulary.templates import Template, as_text

F = TypeVar("F", bound=Callable[..., Any])

PROMPT_ATTRIBUTE = "__trio_agents_prompt__"


class Conversation:
    """`Annotated[str, Conversation]` marks the parameter that names the conversation."""


class Dependencies:
    """`Annotated[T, Dependencies]` marks the parameter that tools get as `dependencies`."""


class Attachment:
    """`Annotated[Image, Attachment]` marks an image, a document, a list of them or `None`."""


def prompt(*, system: str | None = None, user: str | None = None) -> Callable[[F], F]:
    """Give a service's method its templates. Each `{name}` is one of its parameters.

    `system` replaces the agent's. With no `user`, the one parameter left over is the message.
    """

    def declare(method: F) -> F:
        setattr(method, PROMPT_ATTRIBUTE, (system, user))
        return method

    return declare


def marker_of(annotation: Any) -> type | None:
    if is_union(annotation):
        return next(filter(None, map(marker_of, get_args(annotation))), None)
    notes = annotation.__metadata__ if get_origin(annotation) is Annotated else ()
    found = (
        m for m in (Conversation, Dependencies, Attachment) if m in (*notes, *map(type, notes))
    )
    return next(found, None)


class Declaration:
    """A method's parameters and templates, checked against each other."""

    def __init__(self, method: Callable[..., Any]) -> None:
        label = method.__qualname__
        signature = signature_of(method)
        parameters = list(signature.parameters.values())[1:]
        self.returns = resolve(signature.return_annotation, method)
        self._signature = signature.replace(parameters=parameters)
        self._positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self._label = label
        system, user = getattr(method, PROMPT_ATTRIBUTE, (None, None))
        self._system = None if system is None else Template(system)
        self._user = None if user is None else Template(user)
        marked: dict[type | None, list[str]] = {}
        for parameter in parameters:
            if parameter.kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD):
                raise DefinitionError(f"{label}: {parameter} has no name for a template to use")
            marked.setdefault(marker_of(resolve(parameter.annotation, method)), []).append(
                parameter.name
            )
        self._attachments = marked.get(Attachment, [])
        self._options: dict[str, str] = {}
        for marker in (Conversation, Dependencies):
            if len(names := marked.get(marker, [])) > 1:
                raise DefinitionError(
                    f"{label}: only one of {names} can be marked {marker.__name__}"
                )
            self._options.update({marker.__name__.lower(): name for name in names})
        used = {
            name for template in (self._system, self._user) if template for name in template.names
        }
        if unknown := used - {*marked.get(None, []), *marked.get(Conversation, [])}:
            raise DefinitionError(
                f"{label}: {{{min(unknown)}}} is not a parameter that can be text"
            )
        left = [name for name in marked.get(None, []) if name not in used]
        self._message = left.pop() if user is None and len(left) == 1 else None
        if left:
            raise DefinitionError(
                f"{label}: {left} would not be sent; use them in @prompt(user=...)"
            )
        if user is None and self._message is None and not self._attachments:
            raise DefinitionError(f"{label} has no message: add a parameter or @prompt(user=...)")

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[UserMessage, dict[str, Any]]:
        """The message and the options of the call that these arguments ask for."""
        if not kwargs and len(args) == len(self._positional) == len(self._signature.parameters):
            values = dict(zip(self._positional, args, strict=True))
        else:
            try:
                bound = self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self._label}(): {error}") from None
            bound.apply_defaults()
            values = bound.arguments
        parts: list[Any] = []
        if self._user is not None:
            parts.append(_rendered(self._user, values))
        elif self._message is not None:
            parts += _as_parts(values[self._message])
        for name in self._attachments:
            if (files := values[name]) is not None:
                parts += files if isinstance(files, list | tuple) else [files]
        options = {option: values[name] for option, name in self._options.items()}
        if self._system is not None:
            options["system"] = _rendered(self._system, values)
        return UserMessage(parts), options


def _as_parts(value: Any) -> Iterable[InputPart | Media]:
    if isinstance(value, UserMessage):
        return value.parts
    return [value if isinstance(value, Media) else as_text(_whole(value))]


def _rendered(template: Template, values: dict[str, Any]) -> str:
    return template.render({name: _whole(values[name]) for name in template.names})


def _whole(value: Any) -> Any:
    """A value goes to the model as a tool's result does, never as a `str()` that is cut short."""
    if isinstance(value, str | date | time | timedelta):  # These read best as their own text.
        return value
    return to_plain(value)
