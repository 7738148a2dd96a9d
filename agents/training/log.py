"""TensorBoard logs."""

import time
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class Log:
    """Appends to a new event file in a run's folder.

    TensorBoard's own writer works in a thread, where a full disk would print a traceback and not stop the run.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"

    def add(self, values: Mapping[str, Any], step: int) -> None:
        """Log those of `values` that are numbers."""
        scalars = [Summary.Value(tag=tag, simple_value=float(v)) for tag, v in values.items() if isinstance(v, Real)]
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=scalars))
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
