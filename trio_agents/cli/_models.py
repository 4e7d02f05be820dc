"""The `--model` and `--base-url` options."""

import argparse
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .. import providers
from .._models.protocol import Model
from .._vocabulary.errors import MissingExtraError, ModelError, UsageError
from .._vocabulary.messages import UserMessage
from .._vocabulary.requests import ChatRequest

_OTHER_MODELS = (
    "To use another model, pass --model openai:NAME (with --base-url for a server of your own), "
    "or --model scripted, which needs nothing."
)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default="local",
        help="local (the default: a small model on this machine, downloaded once), "
        "PROVIDER:NAME such as openai:gpt-6-luna, or scripted (instant, and not a real model)",
    )
    parser.add_argument("--base-url", metavar="URL", help="the provider's address, if not its own")


def is_local(args: argparse.Namespace) -> bool:
    return bool(args.model.partition(":")[0].strip().lower() == "local")


def _echo(request: ChatRequest) -> str:
    said = [message.text for message in request.messages if isinstance(message, UserMessage)]
    return f"This is a scripted answer to: {said[-1]}"


@asynccontextmanager
async def chosen_model(
    args: argparse.Namespace, *, scripted: Model | None = None
) -> AsyncIterator[Model]:
    """Open the model that the options name. `scripted` replaces the script that only echoes."""
    is_scripted = args.model.strip().lower() == "scripted"
    if args.base_url and (is_local(args) or is_scripted):
        raise UsageError("--base-url needs a provider's model, such as --model openai:NAME")
    if is_scripted:
        from ..testing import ScriptedModel

        print("The model is scripted: its answers are fixed in advance.", file=sys.stderr)
        yield scripted or ScriptedModel(_echo, repeat=True)
        return
    opened = False
    try:
        async with providers.open_model(args.model, base_url=args.base_url) as model:
            opened = True
            yield model
    except (ModelError, MissingExtraError) as error:
        if not opened and is_local(args):
            error.add_note(_OTHER_MODELS)
        raise
