"""Spans and metrics by OpenTelemetry's GenAI conventions."""

from .._vocabulary.extras import needs_extra

with needs_extra("otel"):
    from ._listener import OpenTelemetry

__all__ = ["OpenTelemetry"]
