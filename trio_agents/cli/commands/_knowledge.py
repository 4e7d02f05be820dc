"""What `ingest`, `search` and `ask` share: the index, its embedder, and how it is searched."""

import argparse
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from ... import rag
from ..._vocabulary.errors import StoreError, UsageError
from .._terminal import one_line

_CANDIDATES = 20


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


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question")
    add_index_arguments(parser)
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


def chosen_retriever(args: argparse.Namespace, index: "rag.Index") -> rag.Retriever:
    if not args.question.strip():
        raise UsageError("the question is empty")
    if not args.rerank:
        return index.retriever(top=args.top, mode=args.mode)
    candidates = index.retriever(top=max(args.top, _CANDIDATES), mode=args.mode)
    return rag.Retrieval([candidates], rerank=rag.LocalReranker(top=args.top), max_tokens=10**9)


def citation(number: int, content: rag.Content) -> str:
    page, heading = content.metadata.get("page"), content.metadata.get("heading")
    place = f"{content.source or content.id}{f', page {page}' if page else ''}"
    return one_line(f"[{number}] {place}{f': {heading}' if heading else ''}")
