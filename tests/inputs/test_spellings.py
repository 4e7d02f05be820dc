"""Annotations as a type checker accepts them, in modules that import some names only for it."""

import runpy
import sys
import textwrap

import pytest

from tests.inputs.support import arguments_for
from trio_agents import Agent, DefinitionError, Tool
from trio_agents.testing import ScriptedModel, tool_call

HEAD = """
from __future__ import annotations
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Optional, TypeAlias, TypeVar
"""
REAL = "from trio_agents import ToolContext\n"
HIDDEN = "if TYPE_CHECKING:\n    import absent_stubs\n    from absent_stubs import Db\n    "
SPELLINGS = [
    (REAL + HIDDEN, "ToolContext[Db]"),
    (REAL + HIDDEN, "ToolContext[absent_stubs.pool.Pool[int] | None]"),
    (REAL + HIDDEN, "'ToolContext[\"Db\"]'"),
    (REAL, "ToolContext[str] | None = None"),
    (REAL, "Optional[ToolContext] = None"),
    (REAL, "Annotated[ToolContext[str], 'The call']"),
    (REAL + "C = TypeVar('C', bound=ToolContext)", "C"),
    (REAL + "Context = ToolContext['Db']", "Context"),
    (HIDDEN + REAL, "ToolContext[Db] | None = None"),
    (HIDDEN + "import trio_agents as ta", "ta.ToolContext[Db]"),
    (HIDDEN + "from trio_agents import ToolContext as Context", "Context[Db]"),
    (HIDDEN + REAL + "    Context: TypeAlias = ToolContext[Db]", "Context"),
    (HIDDEN + "from shop_aliases import Context", "Context"),
]
if sys.version_info >= (3, 12):
    SPELLINGS += [
        (REAL + "type Context[T] = ToolContext[T]", "Context[str]"),
        (REAL + HIDDEN + "\ntype Context = ToolContext[Db]", "Context"),
        (HIDDEN + REAL + "    type Context = ToolContext[Db]", "Context"),
    ]


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "shop_aliases.py").write_text(REAL + "Context = ToolContext[str]")
    monkeypatch.syspath_prepend(tmp_path)

    def load(source):
        (path := tmp_path / "shop.py").write_text(HEAD + textwrap.dedent(source))
        return runpy.run_path(str(path))

    yield load
    sys.modules.pop("shop_aliases", None)


async def result_of(function):
    model = ScriptedModel(tool_call("find", item="rope"), "Done.")
    result = await Agent(model, tools=[function]).run("go", dependencies="db")
    assert list(model.requests[0].tools[0].parameters["properties"]) == ["item"]
    return result.tool_executions[0].result


@pytest.mark.parametrize(("names", "spelling"), SPELLINGS)
async def test_a_context_is_recognised(load, names, spelling):
    source = f"{names}\nasync def find(item: str, c: {spelling}) -> Db:\n    return c.dependencies"
    assert await result_of(load(source)["find"]) == "db"


async def test_a_local_alias_and_a_function_with_no_source(load):
    made = load("""
        def make():
            from trio_agents import ToolContext
            Context = ToolContext[str]
            async def find(item: str, c: Context): return c.dependencies
            return find
    """)["make"]()
    assert await result_of(made) == "db"
    exec(
        HEAD + "async def find(item: str, c: x.ToolContext[Db]): return c.dependencies", names := {}
    )
    assert await result_of(names["find"]) == "db"


def test_a_parameters_type_may_be_imported_only_for_typing(load):
    names = load("""
        if TYPE_CHECKING:
            from datetime import date
            from absent_stubs import Db
        def book(day: date): ...
        def query(db: Db): ...
    """)
    assert arguments_for(Tool(names["book"]), day="2027-01-02")["day"].year == 2027
    with pytest.raises(DefinitionError, match="Db"):
        Tool(names["query"])


def test_a_records_annotations_may_all_be_strings(load):
    names = load("""
        import datetime
        from dataclasses import KW_ONLY, InitVar
        from typing import ClassVar, Final

        @dataclass
        class Stay:
            most: ClassVar[int] = 9
            nights: Final[int]
            _: KW_ONLY
            code: InitVar[str] = ""
            date: datetime.date | None = None

            def __post_init__(self, code):
                self.is_member = code == "m"

        def book(stay: Stay) -> Stay: ...
        from trio_agents import Tool, ToolCall
        book = Tool(book)
        given = {"stay": {"nights": 2, "code": "m", "date": "2027-01-02"}}
        stay = book.convert(ToolCall("", "", given))["stay"]
        again = book.result_codec.load(book.result_codec.dump(stay))
    """)
    stay, again = names["stay"], names["again"]
    assert (stay.nights, stay.date.year, again.is_member, again) == (2, 2027, True, stay)
