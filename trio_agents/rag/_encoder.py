"""Finds, loads and runs a small transformer. Everything here blocks."""

import os
from pathlib import Path
from typing import Any

from .._vocabulary.errors import ModelError, TrioAgentsError
from .._vocabulary.extras import needs_extra
from .._vocabulary.json import loads, mend_surrogates
from ._forks import no_fork

# ONNX Runtime reports to its maker unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

with needs_extra("rag"):
    import numpy as np
    import onnxruntime  # type: ignore[import-untyped]
    from numpy.typing import NDArray
    from tokenizers import Tokenizer, Truncation

_SETTINGS = ("config.json", "tokenizer.json", "sentence_bert_config.json", "1_Pooling/config.json")
_WEIGHTS = ("onnx/model.onnx", "model.onnx", "model.safetensors")
_USUAL_TOKENS = 512
_MULTILINGUAL_WORDS = 100_000  # Models of one language know 20,000 to 50,000.


def _weights_in(folder: Path) -> Path | None:
    if all((folder / name).is_file() for name in _SETTINGS[:2]):
        return next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    return None


def _download(name: str) -> Path:
    """The model's folder in Hugging Face's cache. The network is used only if it is not whole."""
    with needs_extra("rag"):
        from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache
    config = try_to_load_from_cache(name, "config.json")
    if not (isinstance(config, str) and _weights_in(Path(config).parent)):
        published = list_repo_files(name)
        config = hf_hub_download(name, "config.json")
        weights = [file for file in _WEIGHTS if file in published]
        # The weights come last, so a folder that has them is whole.
        for file in [file for file in _SETTINGS[1:] if file in published] + weights[:1]:
            hf_hub_download(name, file)
    return Path(config).parent


def _locate(name: str) -> tuple[Path, Path]:
    """A model's folder, and its weights."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _download(name)
    if (weights := _weights_in(folder)) is None:
        raise FileNotFoundError(f"it needs config.json, tokenizer.json and one of {_WEIGHTS}")
    return folder, weights


def _settings(file: Path) -> dict[str, Any]:
    return dict(loads(file.read_bytes())) if file.is_file() else {}


class Encoder:
    """A model and its tokenizer, which any number of threads may use at once."""

    def __init__(self, name: str) -> None:
        try:
            self._load(*_locate(name))
        except TrioAgentsError:
            raise
        except Exception as error:  # The hub, the tokenizer and the runtime share no base class.
            raise ModelError(f"the model {name} could not be loaded: {error}") from error

    def _load(self, folder: Path, weights: Path) -> None:
        config = _settings(folder / "config.json")
        trained_for = _settings(folder / "sentence_bert_config.json").get("max_seq_length")
        positions = min(config.get("max_position_embeddings", _USUAL_TOKENS), _USUAL_TOKENS)
        self.max_tokens: int = trained_for or positions
        self.is_multilingual = config.get("vocab_size", 0) >= _MULTILINGUAL_WORDS
        pooling = _settings(folder / "1_Pooling" / "config.json")
        self.pools_first = (
            pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls"
        )
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        self._truncation = Truncation(self.max_tokens)

        # On a CPU, a text to each core is faster than padded batches, and stops sooner.
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        graph: str | bytes = str(weights)
        if weights.suffix == ".safetensors":
            from ._bert import bert_graph

            graph, arrays = bert_graph(weights, config)
            values = [onnxruntime.OrtValue.ortvalue_from_numpy(a) for a in arrays.values()]
            options.add_external_initializers(list(arrays), values)
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]

    def count(self, text: str) -> int:
        """The tokens of a text, with the model's own marks around it."""
        return len(self._tokenizer.encode(text, padding=None, truncation=None))

    def bytes_per_token(self, text: str) -> float:
        """Low where the model must spell the words out, or does not know the letters."""
        ids = list(self._tokenizer.encode(text, padding=None, truncation=self._truncation).ids)
        known = self._tokenizer.decode(ids, skip_special_tokens=True)
        return len(known.encode()) / max(len(ids) - self.count(""), 1)

    def run(self, *texts: str) -> NDArray[np.float32]:
        """The model's output for a text, or for a pair of them."""
        mended = [mend_surrogates(text) for text in texts]
        tokens = self._tokenizer.encode(
            mended if len(mended) > 1 else mended[0], padding=None, truncation=self._truncation
        )
        known = {
            "input_ids": tokens.ids,
            "token_type_ids": tokens.type_ids,
            "attention_mask": tokens.attention_mask,
            "position_ids": range(len(tokens)),
        }
        feed = {name: np.array([known[name]], np.int64) for name in self._inputs}
        with no_fork:
            output: NDArray[np.float32] = self._session.run(None, feed)[0][0]
        return output
