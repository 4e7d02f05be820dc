"""The child process that downloads, loads and runs a model. It is run as a script.

mistral.rs holds the GIL for as long as it loads, so no thread could keep a loop running meanwhile.

Its output is `{"port", "token"}` or `{"error"}`. Each connection then carries one
request line, and gets `{"text"}` lines, then `{"finish", "usage"}` or `{"error"}`. Closing the
connection stops the generation, and closing stdin ends the process.
"""

import json
import os
import secrets
import select
import signal
import socket
import sys
import threading
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

FILES = ["config.json", "generation_config.json", "tokenizer*.json", "model*.safetensors*"]
# Loading takes this much memory for each byte of 16-bit weights, as they are quantised.
PEAK_PER_BYTE = 1.85


class CannotLoadError(Exception):
    """Its message is for the user."""


def require_memory(name: str, file_bytes: int) -> None:
    import psutil

    needed, free = file_bytes * PEAK_PER_BYTE, psutil.virtual_memory().available
    if free < needed:
        raise CannotLoadError(
            f"memory is short: {name} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free."
        )


def is_complete(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ()
    wanted = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    return all((folder / file).exists() for file in wanted.union(shards or ["model.safetensors"]))


def fetch(name: str) -> Path:
    """The model's folder. One that is in the cache needs no network."""
    if Path(name).is_dir():
        return Path(name)
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    config = None
    with suppress(ValueError):  # The download says what is wrong with the name.
        config = hub.try_to_load_from_cache(name, "config.json")
    if isinstance(config, str) and is_complete(Path(config).parent):
        return Path(config).parent
    try:
        disable_progress_bars()
        files = hub.snapshot_download(name, allow_patterns=FILES, dry_run=True)
        enable_progress_bars()
        size = sum(file.file_size or 0 for file in files)
        require_memory(name, size)
        print(f"Downloading {name} ({size / 1e9:.1f} GB), this time only.", file=sys.stderr)
        return Path(hub.snapshot_download(name, allow_patterns=FILES))
    except CannotLoadError:
        raise
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise CannotLoadError(f"{name} could not be downloaded: {reason}.") from None


def load(name: str) -> Any:
    folder = fetch(name)
    if not is_complete(folder):
        raise CannotLoadError(f"{name} lacks its config, its tokenizer or safetensors weights.")
    if b"<|im_start|>" not in (folder / "tokenizer.json").read_bytes():
        raise CannotLoadError(f"{name} is not a ChatML model: it has no <|im_start|> token.")
    require_memory(name, sum(file.stat().st_size for file in folder.glob("model*.safetensors")))
    print(f"Loading {name}...", file=sys.stderr)
    try:
        import mistralrs

        which: Any = mistralrs.Which.Plain(model_id=str(folder))  # Its stubs refuse their own.
        return mistralrs.Runner(
            which,
            in_situ_quant="Q4K",
            jinja_explicit=str(Path(__file__).with_name("verbatim.jinja")),
            prefix_cache_n=4,
            token_source="none",
        )
    except Exception as error:
        raise CannotLoadError(f"{name} could not be loaded: {error}.") from None


def generate(runner: Any, request: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
    """The engine stops when its stream is dropped."""
    import mistralrs

    try:
        asked = mistralrs.ChatCompletionRequest(model="default", stream=True, **request)
        for chunk in runner.send_chat_completion_request(asked):
            choice, usage = chunk.choices[0], chunk.usage
            yield {"text": choice.delta.content or ""}
            if choice.finish_reason:
                counts = [usage.prompt_tokens, usage.completion_tokens] if usage else []
                yield {"finish": choice.finish_reason, "usage": counts}
    except Exception as error:
        yield {"error": str(error)}


def answer(connection: socket.socket, runner: Any, token: bytes, turn: threading.Lock) -> None:
    def hung_up() -> bool:
        return bool(select.select([connection], [], [], 0)[0])

    with connection, connection.makefile("rb") as lines, suppress(OSError, ValueError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Other users of this machine can reach the port too.
        if not secrets.compare_digest(lines.read(len(token)), token):
            return
        request = json.loads(lines.readline())
        with turn, closing(generate(runner, request)) as replies:
            while not hung_up() and (reply := next(replies, None)):
                connection.sendall(json.dumps(reply).encode() + b"\n")


def exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def main(name: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's, which may go on.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with open(os.dup(1), "w") as parent:
        os.dup2(2, 1)
        try:
            runner = load(name)
        except CannotLoadError as error:
            return json.dump({"error": str(error)}, parent)
        listener, token = socket.create_server(("127.0.0.1", 0)), secrets.token_hex()
        json.dump({"port": listener.getsockname()[1], "token": token}, parent)
    turn = threading.Lock()
    while True:
        arguments = (listener.accept()[0], runner, token.encode(), turn)
        threading.Thread(target=answer, args=arguments, daemon=True).start()


if __name__ == "__main__":
    main(sys.argv[1])
