"""Steps that stream into each other, and commit or are undone as one operation."""

from ._chunks import Keyed, total
from ._run import ChunkStream, PipelineOptions
from ._standard import lines, parallel, partial_json, template, text
from ._step import Step, step

__all__ = [
    "ChunkStream",
    "Keyed",
    "PipelineOptions",
    "Step",
    "lines",
    "parallel",
    "partial_json",
    "step",
    "template",
    "text",
    "total",
]
