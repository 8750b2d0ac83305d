"""Changes to the planted model, each with the claims that are run on it and those of them that must
fail.
"""

from typing import NamedTuple

from gps_metrics import Head
from support.planted import BYPASS, THE_FOUR, WEAK, Circuit


class Mutant(NamedTuple):
    circuit: Circuit
    selected: str  # for -k
    fails: set


def moved(heads):
    return {Head(head.layer - 10, (head.head + 2) % 32): weight for head, weight in heads.items()}


# On heads that do nothing, P8b would read the sign of noise, and P7 divide noise by noise.
ABOUT_HEADS = "(test_3_attention or test_6_published) and not F12 and not P8b"
ALONE = Head(25, 21)
MUTANTS = {
    "removed": Mutant(
        Circuit(movers=WEAK), ABOUT_HEADS, {"F8", "F10", "P5", "P6", "P7", "P8a", "P9"}
    ),
    "shifted": Mutant(
        Circuit(movers=moved(THE_FOUR | WEAK), bypass=moved(BYPASS)),
        f"{ABOUT_HEADS} and not P7",
        {"P3a", "P3c", "P4", "P5", "P6", "P8a", "P9"},
    ),
    "leaking": Mutant(Circuit(leak=0.1, is_short=True), "I2", {"I2a", "I2b", "I2c"}),
    "broken": Mutant(Circuit(is_short=True), "instrument and not I2", {"I3a", "I3b", "I4"}),
    "specialised": Mutant(
        Circuit(garden_path_movers={ALONE: 0.06}, is_short=True), "test_5_a_generic", {"F17"}
    ),
}
