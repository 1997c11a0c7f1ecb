"""The edges of one node or one step, held against the tensors that they come from."""

import pytest
import tiny

import alti_lens as al

MODEL = tiny.hugging_face("gpt2")
TASK = tiny.ids(5), tiny.ids(5, 1), 5, 6


def test_the_edges_out_of_a_head_sum_to_its_effect():
    circuit = al.circuit(MODEL, *TASK)
    edges = circuit.downstream((0, 1), 1000)
    assert {edge.sender for edge in edges} == {"L0H1"}
    assert sum(edge.score for edge in edges) == pytest.approx(float(circuit.heads[0, 1]), abs=1e-5)


def test_downstream_keeps_to_the_named_position():
    circuit = al.circuit(MODEL, *TASK, positions=True)
    expected = [edge for edge in circuit.top(10**6) if edge.sender == "MLP0@3"]
    assert circuit.downstream("MLP0@3", 1000) == expected


def test_downstream_has_a_graphs_edges_out_of_a_node():
    graph = al.graph(MODEL, TASK[0], 5, 6, nodes=8, trials=0)
    expected = graph.edges.query("sender == 'token@2'").sort_values("score", key=abs)[::-1]
    assert graph.downstream("token@2").drop(columns="label").equals(expected.reset_index(drop=True))


def test_the_heads_of_a_routes_edge_sum_to_it():
    routes = al.routes(MODEL, TASK[0])
    edge = next(edge for edge in routes.edges() if edge.kind == "attention")
    assert sum(routes.heads_of(edge).values()) == pytest.approx(edge.weight)
