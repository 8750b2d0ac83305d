"""Does a route that is found unaided have the paper's heads, at the paper's tokens?"""

import pytest
from ioi_circuit import DUPLICATE_TOKEN, INDUCTION, NAME_MOVERS, PREVIOUS_TOKEN, S_INHIBITION
from ioi_prompts import ioi_pairs

from gps_metrics import Count, Flow, faithfulness, find_circuit, sweep_parts, with_words

pytestmark = pytest.mark.circuit_group("A route that is found unaided")
PAIRS = ioi_pairs(320)
FEW, HOLDOUT, DEV = PAIRS[:32], PAIRS[:96], PAIRS[192:]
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
    claim.plot_circuit("The route", with_words(circuit_model, DEV[0], route))
    assert claim(faithfulness(circuit_model, HOLDOUT, keep=route)) == pytest.approx(1, abs=0.2)


@pytest.mark.finding("W15")
@pytest.mark.parametrize("role", WAYS)
def test_it_has_the_papers_heads_at_the_papers_tokens(circuit_model, route, role, claim):
    """The route needs at least half of the {role} heads, between the paper's tokens."""
    heads, source, target = WAYS[role]
    flows = [Flow(head, source, target) for head in heads]
    # The route is on record, so what is measured on this model is that each flow still matters.
    lost = sweep_parts(circuit_model, FEW, route, parts=route & flows) if route & flows else {}
    found = Count({str(flow): flow in lost and abs(lost[flow].value) >= 0.01 for flow in flows})
    assert claim(found.share, published=1) >= 0.5
