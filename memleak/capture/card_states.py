"""What a run of `fit` tells of its card, as a line of JSON for each event."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class CardState:
    """A card as CUDA started, or as the allocator refused a request."""

    device: int
    room: int  # what the allocator may take
    requested: int = 0
    allocated: int = 0
    stranded: int = 0  # of the room, what was neither allocated nor free


def add_state(path: Path, state: CardState) -> None:
    with path.open("a") as file:
        file.write(json.dumps(asdict(state)) + "\n")


def read_states(path: Path) -> list[CardState]:
    lines = path.read_text().splitlines() if path.exists() else []
    return [CardState(**json.loads(line)) for line in lines]
