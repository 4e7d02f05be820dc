"""Steps that stream into each other, and commit or are undone as one operation."""

from ._calls import ChunkStream, PipelineEventStream, PipelineOptions
from ._chunks import Keyed, total
from ._events import PipelineEvent, StepChunk, StepEnded, StepStarted
from ._standard import lines, parallel, partial_json, template, text
from ._step import Step, step

__all__ = [
    "ChunkStream",
    "Keyed",
    "PipelineEvent",
    "PipelineEventStream",
    "PipelineOptions",
    "Step",
    "StepChunk",
    "StepEnded",
    "StepStarted",
    "lines",
    "parallel",
    "partial_json",
    "step",
    "template",
    "text",
    "total",
]
