"""Retrieval: from a folder of files to cited answers. Indexes need the `rag` extra."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names
from .._vocabulary.results import Content
from ._injection import delimited
from ._retrieval import Retrieval, optional, retrieval_tool
from ._stages import Fuser, Injector, Query, Reranker, Retriever, Router, Transformer, follow_up

__all__ = [
    "AnyOf",
    "CohereReranker",
    "Condense",
    "Content",
    "Embedder",
    "Expand",
    "Filter",
    "Fuser",
    "Index",
    "IngestReport",
    "Injector",
    "LocalEmbeddings",
    "LocalReranker",
    "MemoryIndex",
    "ModelRouter",
    "OpenAIEmbeddings",
    "PostgresIndex",
    "Query",
    "Range",
    "Reader",
    "Reranker",
    "Retrieval",
    "Retriever",
    "Router",
    "SQLiteIndex",
    "TavilySearch",
    "TokenLimit",
    "Transformer",
    "UnreadableError",
    "delimited",
    "follow_up",
    "ingest",
    "optional",
    "retrieval_tool",
]

if TYPE_CHECKING:
    from ._embedding import Embedder, TokenLimit
    from ._filters import AnyOf, Filter, Range
    from ._index import Index
    from ._ingest import IngestReport, ingest
    from ._local import LocalEmbeddings, LocalReranker
    from ._model_stages import Condense, Expand, ModelRouter
    from ._postgres import PostgresIndex
    from ._reading.outline import Reader, UnreadableError
    from ._remote import CohereReranker, OpenAIEmbeddings, TavilySearch
    from ._sqlite import MemoryIndex, SQLiteIndex
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "Embedder": "._embedding",
            "TokenLimit": "._embedding",
            "AnyOf": "._filters",
            "Filter": "._filters",
            "Range": "._filters",
            "Index": "._index",
            "IngestReport": "._ingest",
            "ingest": "._ingest",
            "LocalEmbeddings": "._local",
            "LocalReranker": "._local",
            "Condense": "._model_stages",
            "Expand": "._model_stages",
            "ModelRouter": "._model_stages",
            "PostgresIndex": "._postgres",
            "Reader": "._reading.outline",
            "UnreadableError": "._reading.outline",
            "CohereReranker": "._remote",
            "OpenAIEmbeddings": "._remote",
            "TavilySearch": "._remote",
            "MemoryIndex": "._sqlite",
            "SQLiteIndex": "._sqlite",
        },
    )
