"""Self-repair in indirect object identification (Wang et al. 2022; McDougall et al. 2023).

README.md has the method and the results.
"""

import pytest
from ioi_circuit import BACKUP_NAME_MOVERS, NAME_MOVERS, NEGATIVE_NAME_MOVERS
from ioi_prompts import ioi_pairs

from gps_metrics import Pair, Sweep, direct_effects, logit_diff, site_means

DEV, HOLDOUT = ioi_pairs(64, seed=1), ioi_pairs(96, seed=3)
ROLES = {
    "name mover (ablated)": NAME_MOVERS,
    "negative name mover": NEGATIVE_NAME_MOVERS,
    "backup": BACKUP_NAME_MOVERS,
}


@pytest.fixture(scope="session")
def ablated(circuit_model):
    """The model with the name movers at their mean over dev's prompts with unrelated names."""
    unrelated = [Pair(pair.corrupted) for pair in DEV]
    return circuit_model.with_edits(site_means(circuit_model, unrelated, NAME_MOVERS, at="last"))


@pytest.fixture(scope="session")
def before(circuit_model):
    return direct_effects(circuit_model, HOLDOUT)


@pytest.fixture(scope="session")
def after(ablated):
    return direct_effects(ablated, HOLDOUT)


@pytest.fixture(scope="session")
def gains(before, after):
    """How much more each part adds once the name movers are ablated."""
    return Sweep((site, after[site] - before[site]) for site in before)


@pytest.fixture(scope="session")
def repair(before, after, gains):
    """What the rest of the model makes up: the direct loss, less the loss in all."""
    direct_loss = -sum(gains[head] for head in NAME_MOVERS)
    return (direct_loss - (before.total - after.total)).named("the direct loss less the total one")


@pytest.mark.instrument("R1")
def test_direct_effects_add_up(circuit_model, before, claim):
    """All the direct effects and the biases add up to the logit difference."""
    error = sum(before.values()) + before.biases - logit_diff(circuit_model, HOLDOUT)
    assert claim(error.largest, unit="logits") <= 0.001


@pytest.mark.finding("R2")
def test_the_name_movers_write_most_of_it(before, claim):
    """The three name movers write most of the logit difference."""
    claim.show("Direct effects", before.top(12))
    written = sum(before[head] for head in NAME_MOVERS).named("the name movers' direct effect")
    assert claim(written.share_of(before.total)) >= 0.8


@pytest.mark.finding("R3")
def test_yet_ablating_them_costs_little(before, after, claim):
    """Yet ablating them costs little of it."""
    cost = (before.total - after.total).named("lost when the name movers are ablated")
    assert abs(claim(cost.share_of(before.total), published=0.05)) <= 0.2


@pytest.mark.finding("R4")
def test_the_rest_makes_up_for_them(before, after, repair, gains, claim):
    """Other parts make up for over 2 logits of what they wrote."""
    claim.show("Change in direct effect", gains.top(12))
    rows = [
        {"head": head, "role": role, "intact": before[head], "ablated": after[head]}
        | {"gain": gains[head]}
        for role, heads in ROLES.items()
        for head in sorted(heads, key=lambda head: -abs(gains[head].value))
    ]
    caption = "Direct effects in the intact model, and with the name movers ablated."
    claim.attach("each head's role and gain", rows, caption=caption)
    assert claim(repair).low >= 2


@pytest.mark.finding("R5")
def test_the_negative_name_movers_let_up(repair, gains, claim):
    """The negative name movers, summed, supply about as much of that as is published."""
    theirs = sum(gains[head] for head in NEGATIVE_NAME_MOVERS).named("the negative movers' gain")
    each = [f"{head} {gains[head].share_of(repair):z.0%}" for head in NEGATIVE_NAME_MOVERS]
    claim.disclose(f"The negative name movers' shares of the repair are: {', '.join(each)}.")
    assert claim(theirs.share_of(repair), published=0.39) == pytest.approx(0.39, abs=0.1)


@pytest.mark.finding("R6")
def test_the_backups_step_in(repair, gains, claim):
    """The paper's eight backup name movers supply another large share."""
    theirs = sum(gains[head] for head in BACKUP_NAME_MOVERS).named("the gain of the backups")
    assert claim(theirs.share_of(repair)) >= 0.4
