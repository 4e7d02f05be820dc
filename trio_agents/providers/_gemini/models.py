"""What each family of Google's models takes."""

from typing import NamedTuple

from .._model_tables import Table, look_up

_THREE = ("low", "medium", "high")


class GeminiRules(NamedTuple):
    """The defaults are the newest family's."""

    #: Its levels of thinking, least first. One with none takes a budget, if it `thinks`.
    levels: tuple[str, ...] = (*_THREE, "xhigh")
    thinks: bool = True
    #: The budget that `reasoning="none"` asks for, or None if it cannot stop.
    least_budget: int | None = 0
    #: Whether it signs its calls, takes files inside results, and mixes tools with a schema
    #: or with Google's own tools. Gemini 3 began all of these.
    modern_tools: bool = True


_GEMINI_2 = GeminiRules((), modern_tools=False)
_MODELS: Table[GeminiRules] = (
    (r"gemini-2\.5-pro", _GEMINI_2._replace(least_budget=None)),
    # Gemini 3.5 Flash-Lite now answers to this name, and refuses a budget of 0.
    (r"gemini-2\.5-flash$", _GEMINI_2._replace(least_budget=128)),
    (r"gemini-2\.5(?!.*image)", _GEMINI_2),
    (r"gemini-[12]\b|gemma-[123]", _GEMINI_2._replace(thinks=False)),
    (r"gemma-4", GeminiRules(("minimal", "high"))),
    (r"gemini-3-pro", GeminiRules(("low", "high"))),
    (r"gemini-3(\.[0-6])?-flash|flash-lite", GeminiRules(("minimal", *_THREE))),
    (r"gemini-(3|4-argon|4-carbon|flash-latest|pro-latest)", GeminiRules(_THREE)),
    (r"gemini-helium", GeminiRules(("minimal", *_THREE, "xhigh"))),
)


def gemini_rules(name: str) -> GeminiRules:
    return look_up(_MODELS, name, GeminiRules())
