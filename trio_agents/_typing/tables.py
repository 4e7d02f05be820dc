"""Data frames, arrays and ORM objects as simpler values. No library is imported for it."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

_NOT_LOADED = "(not loaded)"


def named(names: Iterable[Any], values: list[Any]) -> Any:
    """A dict, or a list of pairs if a name repeats, as after a join."""
    pairs = dict(zip(names, values, strict=True))
    if len(pairs) == len(values):
        return pairs
    return [list(pair) for pair in zip(names, values, strict=True)]


def _packages(kind: type) -> set[str]:
    return {str(base.__module__).partition(".")[0] for base in kind.__mro__}


def simplifier(kind: type) -> Callable[[Any], Any] | None:
    packages = _packages(kind)
    return next((simplify for name, simplify in _BY_PACKAGE.items() if name in packages), None)


def _table(columns: Iterable[Any], rows: Iterable[Iterable[Any]]) -> dict[str, Any]:
    return {"columns": list(columns), "rows": [list(row) for row in rows]}


def _numpy(value: Any) -> Any:
    numpy = sys.modules["numpy"]
    if not isinstance(value, numpy.ndarray | numpy.generic):
        return str(value) if isinstance(value, numpy.dtype) else _unknown(value)
    dtype = value.dtype
    if dtype.names and not value.ndim:
        return {name: value[name] for name in dtype.names}
    # `tolist` would give integers for times, and digits that a short float never had.
    if not (dtype.names or dtype.kind in "mM" or (dtype.kind in "fc" and dtype.char not in "dD")):
        return value.tolist()
    if value.ndim:
        return list(numpy.asarray(value) if isinstance(value, numpy.matrix) else value)
    text = str(value[()])
    return None if text == "NaT" else float(text) if dtype.char in "ef" else text


def _pandas(value: Any) -> Any:
    pandas = sys.modules["pandas"]
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.Timestamp | pandas.Timedelta):
        return value.isoformat()
    if isinstance(value, pandas.Series):
        return value.to_frame("value" if value.name is None else value.name)
    if isinstance(value, pandas.DataFrame):
        index = value.index
        counts = index.names == [None] and index.equals(pandas.RangeIndex(len(index)))
        levels = [] if counts else [index.get_level_values(at) for at in range(index.nlevels)]
        names = ["index" if level.name is None else level.name for level in levels]
        columns = [*levels, *[column for _, column in value.items()]]
        return _table([*names, *value.columns], zip(*map(_cells, columns), strict=True))
    if isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        return value.tolist() if isinstance(value, pandas.MultiIndex) else _cells(value)
    if isinstance(value, pandas.Period | pandas.Interval):
        return str(value)
    return _unknown(value)


def _cells(column: Any) -> list[Any]:
    """In pandas, NaN means that a value is missing."""
    cells = list(column.to_numpy()) if column.dtype == "float32" else column.tolist()
    return [None if missing else it for it, missing in zip(cells, column.isna(), strict=True)]


def _polars(value: Any) -> Any:
    polars = sys.modules["polars"]
    if isinstance(value, polars.DataFrame):
        return _table(value.columns, zip(*value.get_columns(), strict=True) if value.width else ())
    if isinstance(value, polars.Series):
        return value.to_list()
    return _unknown(value)


def _arrow(value: Any) -> Any:
    if hasattr(value, "column_names"):
        columns = [column.to_pylist() for column in value.columns]
        return _table(value.column_names, zip(*columns, strict=True))
    if hasattr(value, "to_pylist"):
        return value.to_pylist()
    return value.as_py() if hasattr(value, "as_py") else _unknown(value)


def _unknown(value: Any) -> Any:
    raise ValueError("it is not data yet; return a frame, an array or a list")


_BY_PACKAGE = {"pandas": _pandas, "numpy": _numpy, "polars": _polars, "pyarrow": _arrow}


@functools.lru_cache(maxsize=1024)
def _orm_of(kind: Any) -> str | None:
    if hasattr(kind, "_sa_class_manager"):
        return "sqlalchemy"
    has_table = hasattr(getattr(kind, "_meta", None), "fields")
    return next(iter(_packages(kind) & {"django", "peewee"}), None) if has_table else None


def is_orm_row(kind: Any) -> bool:
    return _orm_of(kind) is not None


def columns_of(row: Any) -> dict[str, Any]:
    """Nothing is fetched, as a query here would block the loop."""
    kind: Any = type(row)
    if _orm_of(kind) == "peewee":
        return {name: row.__data__.get(name, _NOT_LOADED) for name in kind._meta.fields}
    if _orm_of(kind) == "django":
        names = [field.attname for field in kind._meta.concrete_fields]
        return {name: vars(row).get(name, _NOT_LOADED) for name in names}
    state = sys.modules["sqlalchemy"].inspect(row)
    if state.expired:
        raise ValueError("a commit has expired it; refresh it, or set expire_on_commit=False")
    absent = _NOT_LOADED if state.has_identity else None
    fields = getattr(kind, "model_fields", {})  # SQLModel can exclude a column.
    names = [it.key for it in state.mapper.column_attrs]
    shown = [name for name in names if not getattr(fields.get(name), "exclude", False)]
    return {name: state.dict.get(name, absent) for name in shown}


def loaded_beside(row: Any) -> dict[str, Any]:
    """The related rows and the computed values that its query has loaded."""
    kind: Any = type(row)
    if _orm_of(kind) == "sqlalchemy":
        state = sys.modules["sqlalchemy"].inspect(row)
        names = [it.key for it in state.mapper.relationships]
        return {name: state.dict[name] for name in names if name in state.dict}
    computed = {name: it for name, it in vars(row).items() if name[0] != "_"}
    if _orm_of(kind) == "peewee":
        return computed | dict(row.__rel__)
    prefetched = getattr(row, "_prefetched_objects_cache", {})
    related: dict[str, Any] = row._state.fields_cache
    return computed | related | {name: list(it) for name, it in prefetched.items()}
