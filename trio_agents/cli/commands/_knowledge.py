"""What `ingest`, `search` and `ask` share: the index, its embedder, and how it is searched."""

import argparse
import json
import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from ... import rag
from ..._vocabulary.errors import StoreError, UsageError
from ...rag._injection import short_names

_CANDIDATES = 20
_NO_BUDGET = 10**9  # So that --top alone says how many passages there are.
_CONDITION = re.compile(r"([^<>=!]+)([<>]?=)(.*)", re.DOTALL)


def add_index_arguments(
    parser: argparse.ArgumentParser, *, default_db: str | None = "kb.db"
) -> None:
    default = f" (default: {default_db})" if default_db else ""
    parser.add_argument(
        "--db", default=default_db, help=f"the index: a SQLite file{default} or a postgresql:// URL"
    )
    parser.add_argument(
        "--embeddings",
        default="local",
        metavar="MODEL",
        help="local (the default: a small model in this process, downloaded once), "
        "local:NAME or openai:NAME; an index is always used with the model that built it",
    )
    parser.add_argument("--embeddings-url", metavar="URL", help="the server, for openai:NAME")


def add_filter_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="use only passages with this metadata; also KEY>=VALUE and KEY<=VALUE",
    )


def _typed(text: str) -> str | float:
    """A number or a bool if that is written just so, as 007 and 1.10 are not."""
    with suppress(ValueError):
        if re.fullmatch(r"true|false|-?\d{1,15}(\.\d+)?", text):
            value: float = json.loads(text)
            return value if json.dumps(value) == text else text
    return text


def _by_key(words: Sequence[str], option: str) -> dict[str, dict[str, list[str]]]:
    """Each key's values, by their operator."""
    found: dict[str, dict[str, list[str]]] = {}
    for word in words:
        if not (parts := _CONDITION.fullmatch(word)) or not parts[3].strip():
            raise UsageError(f"{option} takes KEY=VALUE, not {word!r}")
        found.setdefault(parts[1].strip(), {}).setdefault(parts[2], []).append(parts[3].strip())
    return found


def chosen_metadata(args: argparse.Namespace) -> dict[str, Any]:
    metadata = {}
    for key, given in _by_key(args.metadata, "--metadata").items():
        if given.keys() != {"="}:
            raise UsageError(f"--metadata takes {key}=VALUE, and no range")
        values = [_typed(text) for text in given["="]]
        metadata[key] = values if len(values) > 1 else values[0]
    return metadata


def chosen_filter(args: argparse.Namespace) -> "rag.Filter":
    where: dict[str, rag.AnyOf | rag.Range] = {}
    for key, given in _by_key(args.where, "--where").items():
        if given.keys() == {"="}:  # A program may have stored 2024 as a number or as text.
            where[key] = rag.AnyOf([each for text in given["="] for each in (text, _typed(text))])
        elif "=" in given or any(len(texts) > 1 for texts in given.values()):
            raise UsageError(f"--where takes values of {key}, or one range of it")
        else:
            bounds = {operator: _bound(text) for operator, [text] in given.items()}
            where[key] = rag.Range(at_least=bounds.get(">="), at_most=bounds.get("<="))
    return where


def _bound(text: str) -> str | float:
    return float(text) if re.fullmatch(r"-?\d+\.\d+", text) else _typed(text)


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question")
    add_index_arguments(parser)
    add_filter_argument(parser)
    parser.add_argument("--top", type=int, default=5, help="how many passages (default: 5)")
    parser.add_argument("--mode", choices=["hybrid", "vectors", "keywords"], default="hybrid")
    parser.add_argument(
        "--rerank",
        action="store_true",
        help="let a local cross-encoder, which reads English, order the passages; it is slower",
    )


@asynccontextmanager
async def chosen_index(args: argparse.Namespace, *, create: bool) -> AsyncIterator["rag.Index"]:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    kind, _, name = args.embeddings.partition(":")
    async with AsyncExitStack() as stack:
        embedder: rag.Embedder
        if kind == "openai" and name:
            remote = rag.OpenAIEmbeddings(name, base_url=args.embeddings_url)
            embedder = await stack.enter_async_context(remote)
        elif kind != "local":
            raise UsageError("--embeddings is local, local:NAME or openai:NAME")
        elif args.embeddings_url:
            raise UsageError("--embeddings-url needs --embeddings openai:NAME")
        else:
            embedder = rag.LocalEmbeddings(name) if name else rag.LocalEmbeddings()
        index: rag.Index
        if args.db.startswith(("postgresql://", "postgres://")):
            index = rag.PostgresIndex(args.db, embedder, create=create)
        else:
            index = rag.SQLiteIndex(args.db, embedder, create=create)
            if not create and not index.path.exists():
                raise StoreError(f"there is no index at {args.db}; trio-agents ingest makes one")
        yield await stack.enter_async_context(index)


async def _as_found(rankings: Sequence[Sequence[rag.Content]]) -> Sequence[rag.Content]:
    return rankings[0]


def chosen_retrieval(args: argparse.Namespace, index: "rag.Index") -> rag.Retrieval:
    if not args.question.strip():
        raise UsageError("the question is empty")
    top = max(args.top, _CANDIDATES) if args.rerank else args.top
    retriever = index.retriever(top=top, where=chosen_filter(args), mode=args.mode)
    rerank = rag.LocalReranker(top=args.top) if args.rerank else None
    return rag.Retrieval([retriever], fuse=_as_found, rerank=rerank, max_tokens=_NO_BUDGET)


async def require_passages(index: "rag.Index", where: "rag.Filter") -> None:
    """A model that got none would answer all the same."""
    if not await index.count(where=where):
        raise StoreError(
            "no passage has the metadata that --where asks for; letter case counts"
            if where
            else "the index is empty; trio-agents ingest fills it"
        )


async def folder_names(index: "rag.Index") -> dict[str, str]:
    return short_names(await index.collections())
