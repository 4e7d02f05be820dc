"""What a reader of `Step.stream_events` sees."""

from typing import Any, Literal, TypeAlias

from attrs import frozen

from .._vocabulary.events import FinalResponse, ToolCompensated

# A step's position, after the positions and branch names of the steps that it lies inside.
Path: TypeAlias = tuple[int | str, ...]
Status: TypeAlias = Literal["done", "stopped", "failed"]


@frozen
class StepStarted:
    """A step has the input that it needs to begin. `path` tells apart steps of one name."""

    step: str
    path: Path


@frozen
class StepChunk:
    """A step yielded a chunk. Those that `Step.stream` would give are marked `is_output`."""

    step: str
    path: Path
    chunk: Any
    is_output: bool = False


@frozen
class StepEnded:
    """A step that started has ended. What it did is provisional until `FinalResponse`."""

    step: str
    path: Path
    status: Status


PipelineEvent: TypeAlias = (
    StepStarted | StepChunk | StepEnded | ToolCompensated | FinalResponse[None]
)
