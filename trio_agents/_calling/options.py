"""The options of one call: checking them, laying them over the agent's, and storing them."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from attrs import asdict, evolve

from .._ledger.facts import Lender
from .._models.protocol import Model, full_model
from .._runtime.control import current_frame
from .._runtime.limits import Limits
from .._runtime.plan import Plan, Question, System
from .._tools.approval import FailureHandler
from .._tools.toolbox import Tools, ToolSupply
from .._typing.output import output_type
from .._vocabulary.errors import UsageError
from .._vocabulary.json import MAX_DEPTH, dumps, is_too_deep, loads
from .._vocabulary.messages import Message, Prompt, UserMessage
from .._vocabulary.requests import NO_SETTINGS, ModelSettings, ToolSpec

MAX_METADATA_BYTES = 16_384


class _Default:
    def __repr__(self) -> str:
        return "<the agent's>"


DEFAULT: Any = _Default()


class CallOptions(TypedDict, total=False):
    """The options of one call. Where the agent has one of the same name, this one wins.

    Attributes:
        conversation: The id under which the store keeps this turn, after the earlier ones.
        history: Earlier messages, for callers who keep their own.
        dependencies: Anything that tools and hooks need. It is never stored or sent.
        metadata: A small JSON object that is stored with the call, such as whose it is.
        call_id: The call's id. A call with the same id resumes it, or gives its stored result.
        external_tools: Tools that the caller runs, beside the agent's. One that has the name of
            one of the agent's is left out.
    """

    conversation: str | None
    history: Iterable[Message] | None
    dependencies: Any
    metadata: Mapping[str, Any] | None
    call_id: str | None
    system: System
    model: Model | None
    tools: Tools[Any] | None
    external_tools: Iterable[ToolSpec] | None
    settings: ModelSettings | None
    limits: Limits | None
    accept_incomplete: bool
    on_failure: FailureHandler | None


_CALL_OPTIONS = CallOptions.__optional_keys__
_SECRET_SETTINGS = ("extra_headers",)


def question_for(plan: Plan, prompt: Prompt | None, output: Any, options: CallOptions) -> Question:
    message = prompt if prompt is None or isinstance(prompt, UserMessage) else UserMessage(prompt)
    question = Question(plan=plan, message=message, has_output=output is not DEFAULT)
    question.dependencies = _lender(plan, options.get("dependencies"))
    if options or question.has_output:
        _check(options)
        question.has_id = bool(options.get("call_id"))
        question.history = tuple(options.get("history") or ())
        if not all(isinstance(message, Message) for message in question.history):
            raise TypeError("history must hold messages, such as those of Result.messages")
        question.external_tools = tuple(options.get("external_tools") or ())
        _lay_over(question, output, options)
    return question


def _check(options: CallOptions) -> None:
    if unknown := options.keys() - _CALL_OPTIONS:
        raise TypeError(f"unknown option {min(unknown)!r}; there are {sorted(_CALL_OPTIONS)}")
    conversation = options.get("conversation")
    for name, id in (("conversation", conversation), ("call_id", options.get("call_id"))):
        if id is not None and not (isinstance(id, str) and id):
            # An empty id, as from a missing header, would be shared by strangers.
            raise UsageError(f"{name} must be a string that is not empty: {id!r}")
        if id is not None:  # A member of an enum is formatted by its name.
            options[name] = str.__str__(id)  # type: ignore[literal-required]
    if conversation is not None and options.get("history") is not None:
        raise UsageError("pass conversation or history, not both")
    if (metadata := options.get("metadata")) is not None:
        options["metadata"] = checked_metadata(metadata)


def checked_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, which is what a later reader of the store gets too."""
    if isinstance(metadata, Mapping) and is_too_deep(dict(metadata)):
        raise UsageError(f"metadata may be nested {MAX_DEPTH} levels deep")
    text = dumps(dict(metadata)) if isinstance(metadata, Mapping) else b"null"
    if len(text) > MAX_METADATA_BYTES:
        raise UsageError(f"metadata may have {MAX_METADATA_BYTES} bytes of JSON, not {len(text)}")
    copy = loads(text)
    if type(copy) is not dict or copy != metadata:
        raise UsageError("metadata must be a dict of text, numbers, lists and dicts, as in JSON")
    return copy


def _lender(plan: Plan, given: object) -> Lender:
    if given is None or given is plan.dependencies:
        return "none" if plan.dependencies is None else "agent"
    frame = current_frame.get()
    is_lent = frame and frame.key is not None and given is frame.call.invocation.dependencies
    return "outer" if is_lent and frame and frame.state == "open" else "call"


def _lay_over(question: Question, output: Any, options: CallOptions) -> None:
    """Give the question its plan, and note what a worker would need to make the same again."""
    plan, changes, stored = question.plan, dict[str, Any](), question.options
    lost = ["history"] if question.history else []
    if question.has_output:
        changes["output"] = None if output is str else output_type(output)
        if output is str:
            stored["output"] = "text"
        elif changes["output"] is not plan.output:
            lost.append("output")
    if (system := options.get("system", plan.system)) is not plan.system:
        changes["system"] = stored["system"] = system
        lost += [stored.pop("system") and "system"] if callable(system) else []
    if (model := options.get("model")) is not None:
        changes["model"] = full_model(model)
        lost += ["model"] * (getattr(plan.model, "__wrapped__", plan.model) is not model)
    if (tools := options.get("tools")) is not None:
        changes["tools"] = supply = ToolSupply(tools, has_approver=plan.approver is not None)
        ours, chosen = plan.tools.fixed.by_name, supply.fixed.by_name
        if supply.varies or any(
            it not in ours or ours[it].function != chosen[it].function for it in chosen
        ):
            lost.append("tools")
        else:
            stored["tools"] = [*chosen]
    if question.external_tools:
        stored["external_tools"] = [asdict(spec, recurse=False) for spec in question.external_tools]
    if (settings := options.get("settings")) is not None:
        changes["settings"] = plan.settings | settings
        given = {name: it for name, it in asdict(settings, recurse=False).items() if it is not None}
        lost += [name for name in _SECRET_SETTINGS if given.pop(name, None)]
        stored["settings"] = given
    if (limits := options.get("limits")) is not None:
        changes["limits"] = limits
        stored["limits"] = {name: repr(it) for name, it in asdict(limits).items()}
    if (accept := options.get("accept_incomplete")) is not None:
        changes["accept_incomplete"] = stored["accept_incomplete"] = accept
    if (on_failure := options.get("on_failure", plan.on_failure)) is not plan.on_failure:
        changes["on_failure"] = on_failure
        lost.append("on_failure")
    question.plan, question.lost = evolve(plan, **changes) if changes else plan, lost


def stored_options(plan: Plan, stored: Mapping[str, Any]) -> tuple[Any, CallOptions]:
    """The output type and the options that a stored call had, as far as they were stored."""
    options: dict[str, Any] = {
        name: stored[name] for name in ("system", "accept_incomplete") if name in stored
    }
    if "tools" in stored:
        if gone := [name for name in stored["tools"] if name not in plan.tools.fixed.by_name]:
            raise UsageError(f"the call had the tool {gone[0]}, which the agent no longer has")
        options["tools"] = [plan.tools.fixed.by_name[name] for name in stored["tools"]]
    if "external_tools" in stored:
        options["external_tools"] = [ToolSpec(**spec) for spec in stored["external_tools"]]
    if "settings" in stored:
        options["settings"] = evolve(NO_SETTINGS, **stored["settings"])
    if "limits" in stored:
        options["limits"] = Limits(**{name: _number(it) for name, it in stored["limits"].items()})
    return str if "output" in stored else DEFAULT, CallOptions(**options)  # type: ignore[typeddict-item]


def _number(text: str) -> Any:
    """Limits are stored as text, as JSON has no infinity."""
    return None if text == "None" else int(text) if text.isdigit() else float(text)
