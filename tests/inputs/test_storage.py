"""A value that is stored for a compensator comes back equal, or is refused in words."""

import collections
import enum
import functools
import ipaddress
import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest

from trio_agents import DefinitionError, Document, Image, Tool, ToolCall, tool
from trio_agents._typing.storage import MismatchError, codec_for, readable

T = TypeVar("T")


class Cabin(enum.Enum):
    FIRST = "first"
    NONE = None


class Right(enum.IntFlag):
    READ = 1
    WRITE = 2


class OrderId(str):
    pass


@dataclass
class Booking:
    id: str


@dataclass
class GateBooking(Booking):
    gate: Decimal


@dataclass
class Charge:
    euros: InitVar[int]
    cents: int = field(init=False)

    def __post_init__(self, euros):
        self.cents, self.note = euros * 100, date(2027, 1, 2)

    @functools.cached_property
    def lock(self):
        return threading.Lock()


@attrs.frozen(cache_hash=True)
class Doubled:
    count: int = attrs.field(converter=lambda count: count * 2)
    _token: bytes = b"\xff"


class Card(pydantic.BaseModel, extra="allow"):
    number: pydantic.SecretStr = pydantic.Field(alias="cardNumber")
    row: int | None = pydantic.Field(None, exclude=True)
    site: pydantic.HttpUrl | None = None
    _session: UUID | None = None


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Tree:
    children: "list[Tree]"


class Point(NamedTuple):
    x: float
    when: date


class Row(msgspec.Struct):
    data: bytes


class Guest(TypedDict):
    born: date
    seat: NotRequired[str]


card = Card(cardNumber="4000", site="https://example.com/a", tip=Decimal("1.10"))
card._session = UUID(int=7)
charge = Charge(3)
assert charge.lock
VALUES = [
    (str, "a\0b" + os.fsdecode(b"caf\xe9") + "\ud83d\ude00 é \\n"),
    (int, 10**5000),
    (float, math.inf),
    (float, 1e22),
    (float, 3),
    (Decimal, Decimal("1.10")),
    (Fraction, Fraction(1, 3)),
    (complex, 1j),
    (UUID | str, UUID(int=1)),
    (UUID | str, str(UUID(int=1))),
    (date | None, date(2027, 1, 2)),
    (date, datetime(2027, 1, 2, tzinfo=UTC)),
    (datetime, datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo"))),
    (time, time(1, 2, 3, 4)),
    (timedelta, timedelta(-1, 0, 1)),
    (bytes, b"\0\xff"),
    (Path, Path(os.fsdecode(b"/a/\xff"))),
    (ipaddress.IPv4Address, ipaddress.IPv4Address("10.0.0.1")),
    (Cabin, Cabin.FIRST),
    (Cabin | None, Cabin.NONE),
    (Right, Right.READ | Right.WRITE),
    (Literal[Cabin.FIRST, "first"], Cabin.FIRST),
    (str, OrderId("o1")),
    (tuple[int, Decimal], (1, Decimal(2))),
    (Sequence[int], (1, 2)),
    (frozenset[tuple[int, ...]], frozenset([(1,), (2, 3)])),
    (dict[int, str], {1: "a"}),
    (Mapping[str, int], collections.OrderedDict(b=1, a=2)),
    (dict[str, list[int]], collections.defaultdict(list, a=[1])),
    (collections.Counter[str], collections.Counter("aab")),
    (collections.deque[int], collections.deque([1])),
    (dict[str, Any], {"$stored": "decimal", "value": "1", "a\0": {(1, 2): {None}}}),
    (Image, Image(b"\x89", "image/png", name="a.png")),
    (list[Document], [Document(url="https://example.com/a.pdf")]),
    (Booking, GateBooking("B7", Decimal(2))),
    (Booking | dict[str, str], Booking("B7")),
    (Booking | dict[str, str], {"id": "B7"}),
    (Charge, charge),
    (Doubled, Doubled(2, b"t")),
    (Card, card),
    (pydantic.RootModel[list[date]], pydantic.RootModel[list[date]]([date(2027, 1, 2)])),
    (Page[Booking], Page[Booking](items=[Booking("B7")])),
    (Box[date], Box[date](date(2027, 1, 2))),
    (Tree, Tree([Tree([])])),
    (Point, Point(1.5, date(2027, 1, 2))),
    (Row, Row(b"\xff")),
    (Guest, {"born": date(2027, 1, 2)}),
    (list[dict[str, Any]], [{"a": 1.5, "b": [None, "é"]}] * 20),
    *[
        (list, [{"a": [1]}] * 20 + [{"a": [odd]}])
        for odd in ("\0", 2**70, 1e22, math.inf, (1,), {1: 2}, {"$stored": 1}, Right.READ)
    ],
    # Annotations are often untrue.
    (str, None),
    (Booking, {"id": "B7"}),
    (Decimal, "1.10"),
    (Guest, {"other": (1,)}),
    (dict[str, int], {1: "a"}),
]


def through_a_database(data):
    text = json.dumps(data, allow_nan=False, ensure_ascii=False, sort_keys=True)
    assert "\\u0000" not in text.replace("\\\\", "")
    return json.loads(text.encode())


@pytest.mark.parametrize("annotated", [True, False])
@pytest.mark.parametrize(("annotation", "value"), VALUES, ids=range(len(VALUES)))
def test_a_value_comes_back_equal(annotation, value, annotated):
    codec = codec_for(annotation if annotated else Any)
    again = codec.load(through_a_database(codec.dump(value)))
    assert again == value and type(again) is type(value)
    if isinstance(value, datetime | Doubled | Card | Page):
        assert repr(again) == repr(value)


def test_what_equality_does_not_see_is_kept_too():
    codec = codec_for(tuple[Charge, Card, Doubled, float])
    paid, held, doubled, nan = codec.load(codec.dump((charge, card, Doubled(1), math.nan)))
    assert (paid.note, held.model_fields_set) == (charge.note, {"number", "site", "tip"})
    assert doubled in {Doubled(1)} and math.isnan(nan)


def test_plain_data_and_records_are_stored_as_they_read():
    plain = {"a": [1, 2.5, None, True, "é"], "b": {}}
    assert codec_for(Any).dump(plain) == plain
    assert codec_for(list[GateBooking]).dump([GateBooking("B", Decimal("1.0"))]) == [
        {"id": "B", "gate": "1.0"}
    ]
    shown = readable(codec_for(Any).dump(card))
    assert (shown["number"], shown["tip"]) == ("**********", "1.10")


def test_a_struct_that_its_constructor_would_change_is_refused():
    class Doubling(msgspec.Struct):
        count: int

        def __post_init__(self):
            self.count *= 2

    with pytest.raises(ValueError, match="would not come back equal"):
        codec_for(Doubling).dump(Doubling(1))


def test_the_data_does_not_change_with_the_value():
    value = {"seats": [1]}
    data = codec_for(Any).dump(value)
    value["seats"].append(2)
    assert data == {"seats": [1]}


loop = []
loop.append(loop)


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ({"held": [threading.Lock()]}, r"\$.held\[0\]: lock"),
        (Box(print), r"\$.item"),
        (collections.deque([1], 5), "maxlen"),
        (collections.defaultdict(lambda: 1), "default_factory"),
        (loop, "holds itself"),
    ],
)
def test_what_would_be_lost_is_named(value, named):
    with pytest.raises(ValueError, match=named):
        codec_for(Any).dump(value)


class Handle:
    pass


@pytest.mark.parametrize(
    "annotation",
    [Handle, Handle | None, list[Handle], Box[Handle], Callable[[], int], Iterator[int], type[int]],
)
def test_a_type_that_can_never_be_stored_is_refused(annotation):
    with pytest.raises(DefinitionError, match="cannot be stored"):
        codec_for(annotation)


def record(*fields):
    return make_dataclass("Booking", fields)


@pytest.mark.parametrize(
    ("now", "named"),
    [
        (record(("ref", str | None, None)), r"\$.id: it is stored, but"),
        (record(("id", str), ("seat", str | None)), r"\$.seat: it is required"),
        (record(("id", int)), r"\$.id: a stored str"),
        (pydantic.create_model("Booking", ref=(str | None, None)), r"\$.id"),
        (TypedDict("Booking", {"ref": NotRequired[str]}), "keys"),
        (list[str], "does not fit"),
    ],
)
def test_data_that_no_longer_fits_is_refused(now, named):
    with pytest.raises(MismatchError, match=named):
        codec_for(now).load(codec_for(Booking).dump(Booking("B7")))


def test_a_deploy_may_add_a_default_rename_the_class_or_widen_the_type():
    data = codec_for(Booking).dump(Booking("B7"))
    grown = make_dataclass("Grown", [("id", str), ("seats", list, field(default_factory=list))])
    assert codec_for(grown).load(data) == grown("B7", [])
    assert codec_for(Booking | Point | None).load(data) == Booking("B7")


@pytest.mark.parametrize("tag", ["this:Zen", "subprocess:Popen", "os:system", "builtins:type"])
def test_a_stored_name_imports_and_runs_nothing(tag):
    with pytest.raises(MismatchError):
        codec_for(Any).load({"$stored": tag, "value": ["true"]})
    assert "this" not in sys.modules


SHOP = """
import dataclasses, enum, json, typing
from trio_agents._typing.storage import codec_for

def make():
    Cabin = enum.Enum("Cabin", ["FIRST"], qualname="make.<locals>.Cabin")
    @dataclasses.dataclass
    class Seat:
        cabin: object
    return Seat(Cabin.FIRST)

value, codec = make(), codec_for(typing.Any)
if __name__ == "__main__":
    print(json.dumps(codec.dump(value)))
"""


def test_another_process_finds_the_classes_of_a_script(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    data = subprocess.check_output([sys.executable, "shop.py"], cwd=tmp_path, text=True)
    check = f"from shop import *; assert codec.load(json.loads({data!r})) == value"
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)


def test_what_format_1_stored_is_read_by_the_type():
    assert codec_for(GateBooking).load_plain({"id": "B", "gate": "2"}) == GateBooking("B", 2)
    assert codec_for(dict[int, bytes]).load_plain({"1": "/w=="}) == {1: b"\xff"}
    assert codec_for(Any).load_plain({"$stored": 1}) == {"$stored": 1}
    with pytest.raises(MismatchError):
        codec_for(Booking).load_plain({"ref": "B"})


def test_a_tools_result_is_typed_by_its_annotation_or_its_compensators():
    async def untyped(): ...
    async def undo(result: Booking): ...
    async def handle() -> Handle: ...

    made = Tool(untyped)
    assert made.result_codec.load({"id": "B"}) == {"id": "B"}
    made.compensate(undo)
    assert made.result_codec.load({"id": "B"}) == Booking("B")
    made = Tool(handle)
    assert made.result_codec.dump(None) is None
    made.on_commit(lambda result: None)
    with pytest.raises(DefinitionError, match=r"handle.*Handle"):
        made.result_codec  # noqa: B018


def test_arguments_keep_the_defaults_of_their_own_time():
    unset = object()

    @tool
    def before(day: date, fee: Decimal = Decimal(5), note: Any = unset): ...
    @tool
    def after(day: date, fee: Decimal = Decimal(9), note: Any = unset, seats: int = 1): ...
    @tool
    def renamed(when: date | None = None, fee: Decimal = Decimal(5), note: Any = unset): ...

    arguments = before.convert(ToolCall("", "", {"day": "2027-01-02"}))
    data = through_a_database(before.arguments_codec.dump(arguments))
    assert after.arguments_codec.load(data) == arguments | {"seats": 1}
    assert before.arguments_codec.load_plain({"day": "2027-01-02"}) == arguments
    with pytest.raises(MismatchError, match=r"\$.day"):
        renamed.arguments_codec.load(data)


def test_numpy_scalars_and_orm_rows():
    numpy, orm = pytest.importorskip("numpy"), pytest.importorskip("sqlalchemy.orm")

    class Base(orm.MappedAsDataclass, orm.DeclarativeBase):
        pass

    class Order(Base):
        __tablename__ = "orders"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)

    value = [numpy.int64(3), numpy.float64(0.1), numpy.float32(0.1), numpy.True_, Order(1)]
    again = codec_for(Any).load(through_a_database(codec_for(Any).dump(value)))
    assert again == value and list(map(type, again)) == list(map(type, value))
