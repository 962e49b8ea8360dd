"""What `foldwise exec` tells the plug-in, and what it hears back. Both sides import this, so it stays light."""

import json
import os
from pathlib import Path
from typing import NamedTuple

_VARIABLE = "FOLDWISE_PLUGIN"

LOADED, COMPUTED = "loaded", "computed"


class Options(NamedTuple):
    news: str
    """A folder, in which the plug-in makes a file for each thing that has happened."""
    target: str = "cpu"
    threads: int | None = None
    precision: str = "f32"
    records: str | None = None
    graphs: str | None = None
    """The folder to save each graph in."""

    @staticmethod
    def from_environment() -> "Options":
        return Options(*json.loads(os.environ[_VARIABLE]))

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self)}

    def announce(self, event: str) -> None:
        if os.path.isdir(self.news):  # a program may outlive `foldwise exec`
            Path(self.news, event).touch()

    def has_happened(self, event: str) -> bool:
        return Path(self.news, event).exists()
