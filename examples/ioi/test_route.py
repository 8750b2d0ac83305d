"""Does a route that is found unaided have the paper's heads, at the paper's tokens?"""

import pytest
from ioi_circuit import DUPLICATE_TOKEN, INDUCTION, NAME_MOVERS, PREVIOUS_TOKEN, S_INHIBITION
from ioi_prompts import ioi_pairs

from gps_metrics import Count, Flow, faithfulness, find_circuit

pytestmark = pytest.mark.circuit_group("A route that is found unaided")
PAIRS = ioi_pairs(320)
HOLDOUT, DEV = PAIRS[:96], PAIRS[192:]
# Each class's heads, and the stretches that the paper has them read from and write to.
WAYS = {
    "name movers": (NAME_MOVERS, "[IO]", "[last]"),
    "S-inhibition": (S_INHIBITION, "[S2]", "[last]"),
    "duplicate token": (DUPLICATE_TOKEN, "[S1]", "[S2]"),
    "induction": (INDUCTION, "[after S1]", "[S2]"),
    "previous token": (PREVIOUS_TOKEN, "[S1]", "[after S1]"),
}


@pytest.fixture(scope="session")
def route(circuit_model, baseline):
    return baseline.keep("route", lambda: find_circuit(circuit_model, DEV, flows=100))


@pytest.mark.finding("W14")
def test_the_route_does_the_task(circuit_model, route, claim):
    """A route of 100 flows does the task alone, on other prompts than it was found on."""
    claim.plot_circuit("The route", route)
    assert claim(faithfulness(circuit_model, HOLDOUT, keep=route)) == pytest.approx(1, abs=0.2)


@pytest.mark.finding("W15")
@pytest.mark.parametrize("role", WAYS)
def test_it_has_the_papers_heads_at_the_papers_tokens(route, role, claim):
    """The route has at least half of the {role} heads, between the paper's tokens."""
    heads, source, target = WAYS[role]
    found = Count({str(head): Flow(head, source, target) in route for head in heads})
    assert claim(found.share, published=1) >= 0.5
