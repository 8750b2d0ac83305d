"""Graphs in EAP-IG's format: which edges are taken, and what is said of its conventions."""

import json

import pytest
from support.tiny import WORDS, tiny_model, tiny_module, word_tokenizer

from gps_metrics import (
    Circuit,
    CircuitError,
    CircuitWarning,
    Pair,
    faithfulness_error,
    find_circuit,
    load_model,
)

PAIRS = [Pair(f"w3 {word} w5", "w3 w6 w7", " w1", " w2") for word in WORDS[10:20]]
SCORES = {"input->m0": -3.0, "m0->logits": 2.0, "a1.h0->a2.h1<q>": 1.0, "input->logits": 0.5}


def whole_graph(folder, in_graph, parallel=False):
    sources, names = ["input"], []
    for layer in range(4):
        heads = [f"a{layer}.h{head}" for head in range(4)]
        names += [f"{source}->{head}<{x}>" for source in sources for head in heads for x in "qkv"]
        names += [f"{source}->m{layer}" for source in (sources if parallel else sources + heads)]
        sources += [*heads, f"m{layer}"]
    names += [f"{source}->logits" for source in sources]
    edges = {name: {"score": SCORES.get(name, 0), "in_graph": in_graph} for name in names}
    (folder / "graph.json").write_text(
        json.dumps({"cfg": {"n_layers": 4, "n_heads": 4}, "edges": edges})
    )
    return folder / "graph.json"


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("in_graph", [False, True])
def test_a_graph_with_no_selection_needs_a_size(tmp_path, in_graph, parallel):
    path = whole_graph(tmp_path, in_graph, parallel)
    with pytest.raises(CircuitError, match=r"no circuit has been selected.*edges=200"):
        Circuit.load(path)
    with pytest.warns(CircuitWarning, match="would drop 1 of these 3 edges"):
        circuit = Circuit.load(path, edges=3)
    assert circuit == Circuit(["embed->L0mlp_in", "L0mlp->output", "L1H0->L2H1q"])
    with pytest.raises(CircuitError, match="4 of its edges have a score"):
        Circuit.load(path, edges=5)


def test_our_own_file_has_no_scores(tmp_path):
    Circuit(["embed->output"]).save(tmp_path / "a.json")
    with pytest.raises(CircuitError, match="Leave out edges="):
        Circuit.load(tmp_path / "a.json", edges=1)


@pytest.mark.filterwarnings("error::gps_metrics.CircuitWarning")
def test_one_is_scored_after_a_bos_unless_the_user_chose(tmp_path):
    with pytest.warns(CircuitWarning, match="always adds a BOS"):
        circuit = Circuit.load(whole_graph(tmp_path, True), edges=2)
    module, adding_none = tiny_module("llama"), word_tokenizer(bos=False)
    by_default, with_bos, without = (
        faithfulness_error(load_model(module, adding_none, bos=bos), PAIRS, circuit)
        for bos in (None, True, False)
    )
    assert by_default.by_item == with_bos.by_item != without.by_item
    assert "read after <s>" in by_default.method


@pytest.mark.filterwarnings("ignore:find_circuit")
def test_where_edges_are_refused_the_advice_to_use_nodes_works():
    model = tiny_model()
    model.module.model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(CircuitError, match="Use a circuit of nodes"):
        find_circuit(model, PAIRS, edges=3, steps=0)
    assert len(find_circuit(model, PAIRS, nodes=3, steps=0)) == 3
