"""OpenTelemetry: spans that join into one trace across restarts, and metrics."""

from harness_ext.otel.logs import add_task_ids_to_logs
from harness_ext.otel.telemetry import Telemetry, trace_metadata

__all__ = ["Telemetry", "add_task_ids_to_logs", "trace_metadata"]
