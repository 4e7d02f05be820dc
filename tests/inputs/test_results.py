"""Whatever a tool returns reaches the model whole and true, or fails clearly."""

import base64
import collections
import io
import json
import math
import sqlite3
import types
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

import attrs
import pydantic
import pytest

from trio_agents import Agent, Document, Image, ToolError, tool
from trio_agents.testing import ScriptedModel, tool_call

PICTURE = Image(b"\x89PNG", "image/png")


async def message_for(result, **options):
    async def get():
        return result

    model = ScriptedModel(tool_call("get"), "Done.")
    await Agent(model, tools=[get], **options).run("go")
    return model.requests[1].messages[-1]


async def seen(result):
    return json.loads((await message_for(result)).text)


class Scan(pydantic.BaseModel):
    data: bytes = b"\xff\0"
    extra: Any = None
    key: pydantic.SecretStr = pydantic.SecretStr("sk-1")


class Redacted(pydantic.BaseModel):
    card: str

    @pydantic.field_serializer("card", when_used="json")
    def hide(self, card):
        return card[-2:]


@attrs.define
class Seat:
    row: int
    _token: str = "t"


@dataclass
class Holder:
    it: Any


class Money:
    def __str__(self):
        return "5 EUR"


class Shortened:
    def __repr__(self):
        return "Rows([1, 2, ..., 999])"


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ([math.inf, -math.inf, math.nan], ["Infinity", "-Infinity", "NaN"]),
        (Scan(extra=[math.inf]), {"data": "/wA=", "extra": ["Infinity"], "key": "**********"}),
        (Redacted(card="4012"), {"card": "12"}),
        (Holder(memoryview(b"\xff")), {"it": base64.b64encode(b"\xff").decode()}),
        ({(1, "a"): Decimal("1.10"), date(2027, 1, 2): 1}, {'[1,"a"]': "1.10", "2027-01-02": 1}),
        ({1: "a", "1": "b"}, [["1", "a"], ["1", "b"]]),
        (collections.namedtuple("Row", "id name")(1, "Kim"), {"id": 1, "name": "Kim"}),
        (collections.deque(range(2000)), list(range(2000))),
        (
            types.SimpleNamespace(seat=Seat(1), keys={"a": 1}.keys()),
            {"seat": {"row": 1}, "keys": ["a"]},
        ),
        (io.BytesIO(b"\xff"), "/w=="),
        (Money(), "5 EUR"),
        (KeyError("a"), "KeyError: 'a'"),
        (None, None),
    ],
)
async def test_plain_python(result, expected):
    assert await seen(result) == expected


async def test_a_file_anywhere_in_a_record_goes_as_a_file():
    pdf = Document(b"%PDF", "application/pdf", name="a.pdf")
    text, *files = (await message_for({"a": Holder(PICTURE), "b": Scan(extra=[pdf])})).parts
    assert files == [PICTURE, pdf]
    assert "attached file 2: a.pdf" in json.loads(text)["b"]["extra"][0]


@pytest.mark.parametrize(
    "result",
    [
        object(),
        Holder(object()),
        Shortened(),
        iter([1]),
        lambda: 1,
        types.ModuleType("m"),
        10**5000,
    ],
    ids=range(7),
)
async def test_what_cannot_be_shown_fails_the_call_unless_the_handler_answers(result):
    with pytest.raises(ToolError, match="cannot encode"):
        await message_for(result)
    message = await message_for(result, on_tool_error=lambda error, call: "It failed.")
    assert message.text.endswith("It failed.")


async def test_a_result_that_cannot_be_shown_is_undone_and_its_place_named():
    undone, result = [], {"rows": [1, Holder(object())]}

    @tool
    async def get():
        return result

    get.compensate(undone.append)
    with pytest.raises(ToolError, match=r"\$.rows\[1\].it"):
        await Agent(ScriptedModel(tool_call("get")), tools=[get]).run("go")
    assert undone == [result]


async def test_database_rows_keep_columns_of_one_name():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        rows = [database.execute(it).fetchone() for it in ("select 1 a", "select 1 id, x'ff' id")]
    assert await seen(rows) == [{"a": 1}, [["id", 1], ["id", "/w=="]]]


async def test_arrays():
    numpy = pytest.importorskip("numpy")
    result = [
        numpy.arange(3000).reshape(1000, 3),
        numpy.array([0.1, numpy.inf], "float32"),
        numpy.array(["2027-01-02T03:04:05.000000006", "NaT"], "datetime64[ns]"),
        numpy.array([(1, b"a")], [("id", "i4"), ("tag", "S1")]),
        numpy.ma.array([1, 2], mask=[False, True]),
        {numpy.int64(1): numpy.bool_(True), numpy.str_("k"): numpy.timedelta64(3, "D")},
    ]
    assert await seen(result) == [
        result[0].tolist(),
        [0.1, "Infinity"],
        ["2027-01-02T03:04:05.000000006", None],
        [{"id": 1, "tag": "YQ=="}],
        [1, None],
        {"1": True, "k": "3 days"},
    ]


async def test_pandas():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        [[2**60 + 1, 0.5, None], [2, None, "2027-01-02"]], ["a", "a"], [*"xxt"]
    )
    frame["t"] = pandas.to_datetime(frame["t"])
    assert await seen(frame) == {
        "columns": ["index", "x", "x", "t"],
        "rows": [["a", 2**60 + 1, 0.5, None], ["a", 2, None, "2027-01-02T00:00:00"]],
    }
    sales = pandas.DataFrame({"shop": ["a", "a"], "day": [1, 2], "euros": [3, 4]})
    assert await seen(sales.groupby(["shop", "day"]).euros.sum()) == {
        "columns": ["shop", "day", "euros"],
        "rows": [["a", 1, 3], ["a", 2, 4]],
    }
    long = pandas.Series(range(500))
    assert (await seen(long))["rows"] == [[at] for at in range(500)]
    assert await seen([sales.shop.unique(), sales.columns]) == [["a"], ["shop", "day", "euros"]]
    with pytest.raises(ToolError, match="GroupBy"):
        await seen(sales.groupby("shop"))


@pytest.mark.parametrize(("name", "maker"), [("polars", "DataFrame"), ("pyarrow", "table")])
async def test_other_frames(name, maker):
    columns = {"n": list(range(100)), "day": [date(2027, 1, 2)] * 100, "l": [[1]] * 100}
    frame = getattr(pytest.importorskip(name), maker)(columns)
    rows = [[at, "2027-01-02", [1]] for at in range(100)]
    assert await seen([frame, frame["n"]]) == [{"columns": [*columns], "rows": rows}, columns["n"]]


async def test_sqlalchemy():
    sql, orm = pytest.importorskip("sqlalchemy"), pytest.importorskip("sqlalchemy.orm")

    class Base(orm.DeclarativeBase):
        pass

    class Order(Base):
        __tablename__ = "orders"
        id = orm.mapped_column(sql.Integer, primary_key=True)
        lines = orm.relationship("Line", back_populates="order")

    class Line(Base):
        __tablename__ = "lines"
        id = orm.mapped_column(sql.ForeignKey("orders.id"), primary_key=True)
        order = orm.relationship(Order, back_populates="lines")

    engine = sql.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add(order := Order(id=1, lines=[Line()]))
        session.flush()
        assert await seen(order) == {"id": 1, "lines": [{"id": 1, "order": {"id": 1}}]}
        rows = session.execute(sql.text("select id, 2 as keys from orders"))
        assert await seen(rows.all()) == [{"id": 1, "keys": 2}]
        for lazy in (
            session.execute(sql.select(Order.id)),
            session.query(Order),
            sql.select(Order),
        ):
            with pytest.raises(ToolError, match="return a list"):
                await seen(lazy)
        session.commit()
        with pytest.raises(ToolError, match="expire_on_commit"):
            await seen(order)
    engine.dispose()


async def test_django_and_peewee():
    django, peewee = pytest.importorskip("django"), pytest.importorskip("peewee")
    from django.conf import settings
    from django.db import models

    settings.configure()
    django.setup()

    class Order(models.Model):
        total = models.DecimalField()

        class Meta:
            app_label = "shop"

    class Line(peewee.Model):
        item = peewee.TextField()

    result = [Order(id=1, total=Decimal("1.10")), Line(id=2, item="rope")]
    assert await seen(result) == [{"id": 1, "total": "1.10"}, {"id": 2, "item": "rope"}]
    for lazy in (Order.objects.all(), Order.objects, Line.select()):
        with pytest.raises(ToolError, match="return a list"):
            await seen(lazy)
