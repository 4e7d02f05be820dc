"""The states of a live call, and the one table of the ways between them.

    WORKING <-> ANSWERED --> COMMITTING --> COMMITTED or UNKNOWN
       |  \\-> KEEPING ---------^     \\
       |  \\-> PARKING --> SAVING ----->--> PARKED or UNKNOWN
       \\---> FAILED                   \\
        all of these ----------------> UNDOING --> UNDONE or UNSETTLED

A request that the table has no entry for changes nothing: a call that has begun to commit cannot
be stopped, nor can a recovery that has taken up a committed one. An inner call is COMMITTED
once it has handed its work to the call around it.
"""

from enum import Enum, auto
from typing import Literal, TypeAlias


class State(Enum):
    WORKING = auto()
    ANSWERED = auto()  # The commit waits for the reader to get to the end.
    FAILED = auto()  # `on_failure` has yet to choose.
    KEEPING = auto()
    PARKING = auto()
    UNDOING = auto()
    COMMITTING = auto()
    SAVING = auto()
    COMMITTED = auto()
    PARKED = auto()
    UNKNOWN = auto()
    UNDONE = auto()
    UNSETTLED = auto()


Trigger: TypeAlias = Literal[
    "answer",
    "steer",
    "finish",
    "suspend",
    "fail",
    "abort",
    "keep",
    "park",
    "write",
    "found committed",
    "written",
    "refused",
    "lost",
    "settled",
    "unsettled",
]

TRANSITIONS: dict[State, dict[Trigger, State]] = {
    State.WORKING: {
        "answer": State.ANSWERED,
        "finish": State.KEEPING,
        "suspend": State.PARKING,
        "found committed": State.COMMITTING,
        "fail": State.FAILED,
        "abort": State.UNDOING,
    },
    State.ANSWERED: {
        "steer": State.WORKING,
        "finish": State.KEEPING,
        "write": State.COMMITTING,
        "fail": State.UNDOING,
        "abort": State.UNDOING,
    },
    State.FAILED: {"keep": State.KEEPING, "park": State.PARKING, "abort": State.UNDOING},
    State.KEEPING: {"write": State.COMMITTING, "fail": State.UNDOING, "abort": State.UNDOING},
    State.PARKING: {"write": State.SAVING, "fail": State.UNDOING, "abort": State.UNDOING},
    State.COMMITTING: {"written": State.COMMITTED, "refused": State.UNDOING, "lost": State.UNKNOWN},
    State.SAVING: {"written": State.PARKED, "refused": State.UNDOING, "lost": State.UNKNOWN},
    State.UNDOING: {"settled": State.UNDONE, "unsettled": State.UNSETTLED},
}

# Nothing that a reader or a cancel scope does can change the outcome any more.
DECIDED = frozenset({State.COMMITTING, State.SAVING, State.COMMITTED, State.PARKED, State.UNKNOWN})
