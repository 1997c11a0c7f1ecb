"""What each kind of page must show, from the results' own methods and with no code of the views.

`PANELS[kind](result, state)` returns every panel by its title. `CLAIMS[kind](result)` returns what
the headline must say: its words, and all of its numbers in order.
"""

from dataclasses import dataclass, field
from itertools import combinations

import torch

import alti_lens as al


@dataclass(frozen=True)
class State:
    """The menus' values, and the selected positions in the panel of one title."""

    menus: dict
    title: str = ""
    chosen: tuple = ()

    def of(self, title):
        return list(self.chosen) if title == self.title else []


@dataclass(frozen=True)
class Numbers:
    """A panel's values. With `tokens` it is text, with `labels` a list, and otherwise a map."""

    values: torch.Tensor
    total: float | None = None
    others: dict = field(default_factory=dict)
    tokens: object = None
    labels: list | None = None
    is_rate: bool = False
    is_partial: bool = False  # Whether the page may list only some of the labels.


@dataclass(frozen=True)
class Network:
    """The score of each edge by its label, and for a node the total of each of its tables."""

    edges: dict
    totals: object


@dataclass(frozen=True)
class Scatter:
    table: object
    outliers: object
    labels: list


def named(parts, total=None, **options):
    return Numbers(torch.tensor(list(parts.values())), total, labels=list(parts), **options)


def text(result, title, values, total=None, others=None, **options):
    """Return the input's panel, and that of any image. Each image token covers one cell."""
    panels = {title: Numbers(values, total, others or {}, result._tokens, **options)}
    if result.boxes:
        panels["Image 0"] = Numbers(values[list(result.boxes)], values[list(result.boxes)].sum())
    return panels


def beside_tokens(result):
    return {name: part for name, part in result.terms.items() if name != "tokens"}


def alti(mix, state):
    whole = 0 if "difference" in mix.info.derived else 1
    first, last = sorted(int(state.menus.get(name, 0)) for name in ("From layer", "To layer"))
    is_window = "To layer" in state.menus and last - first + 1 < len(mix.layers)
    is_reversed = state.menus["Show"] == "where it goes"
    chosen = state.of("Input")
    if not state.title and (is_window or is_reversed):
        chosen = [len(mix.scores) - 1]
        if state.menus.get("Units") == "words":
            chosen = mix._tokens.words()[-1]
    if not chosen:
        return text(mix, "Input", mix.scores, whole, beside_tokens(mix))
    rollout = mix.rollout(first, last + 1) if is_window else mix.rollout()
    row, others, has_sink = rollout[chosen].mean(0), {}, "the sink" in mix.terms
    if has_sink:
        others["the sink"] = float(row[0])
    if mix.edits:
        others["your edits"] = whole - float(row.sum())
    if has_sink:
        row[0] = 0
    panels = text(mix, "Input", row, whole, others)
    if is_reversed:
        if has_sink and len(chosen) > 1:
            chosen = [k for k in chosen if k]
        panels["Input"] = Numbers(rollout[:, chosen].sum(1), tokens=mix._tokens, is_rate=True)
    return panels


def objective(why):
    return float(why.logit if why.centred_logit is None else why.centred_logit)


def alti_logit(why, state):
    is_source = torch.arange(len(why.scores)) < why.n_source
    maps = {"Cross-attention heads": is_source, "Self-attention heads": ~is_source}
    if not why.n_source:
        maps = {"Heads": ~is_source}
    panels = text(why, "Input", why.scores, why.terms["tokens"])
    tokens = state.of("Input") or list(range(len(why.scores)))
    score, by_layer = why.scores[tokens].sum(), why.by_layer[:, tokens].sum(1)
    embedding = score - by_layer.sum()
    for title, side in maps.items():
        direct = (why.direct * side).flatten(0, 1)
        heads = direct.sum(1) if why.n_source else why.heads.flatten()
        panels[title] = Numbers(heads, heads.sum())
        if state.of("Input"):
            others = {"the embedding": embedding}
            others["moved by routing"] = score - why.unrouted[tokens].sum()
            if why.n_source:
                others["the other heads"] = (why.direct * ~side)[..., tokens].sum()
            panels[title] = Numbers(direct[:, tokens].sum(1), score, others)
        if state.of(title):
            read, total = direct[state.of(title)].sum(0), heads[state.of(title)].sum()
            others = {} if why.n_source else {"from no input token": total - read.sum()}
            panels |= text(why, "Input", read, total, others)
    layers = {"embedding": embedding} | {f"layer {k}": part for k, part in enumerate(by_layer)}
    return panels | {
        "The whole": named(why.terms, objective(why)),
        "Each MLP": named({f"MLP{k}": part for k, part in enumerate(why.mlp)}, why.terms["MLPs"]),
        "By layer": named(layers, score),
    }


def attribution(result, state):
    total = result.logit if "biases" in result.terms else sum(result.terms.values())
    return text(result, "Input", result.scores, total, beside_tokens(result))


def whole_answer(batch, state):
    """The page of a `target`: that of the sum over all its tokens, or over the selected ones."""
    parts = batch.on_prompt()
    shown = al.Batch([parts[k] for k in state.of("Answer")] or parts).sum()
    by_token = parts.stack()[:, state.of("Input") or slice(None)].sum(1)
    answer = Numbers(by_token, by_token.sum(), tokens=Spelled([part.answer for part in parts]))
    return {"Answer": answer} | PANELS[shown._KIND](shown, state)


class Spelled:
    """Stands in for tokens, of which each is a character or a whole statement."""

    boxes = ()

    def __init__(self, pieces):
        self.pieces = pieces

    def words(self):
        starts = [k for k, piece in enumerate(self.pieces) if not k or piece[0] == " "]
        ends = [*starts[1:], len(self.pieces)]
        return [list(range(*pair)) for pair in zip(starts, ends, strict=True)]


def alti_plus(out, state):
    share = out.share(state.of("Source") or None)
    panels = {"Answer": Numbers(share, tokens=out._target, is_rate=True)}
    rows = state.of("Answer")
    if not rows:
        return panels | text(out, "Source", out.scores, 1, beside_tokens(out))
    shares = torch.stack([out.share(k)[rows].mean() for k in range(len(out.scores))])
    others = {"the answer's earlier tokens": out.prefix[rows].sum(1).mean()}
    if "the sink" in out.terms:
        others["the sink"] = out.sink[rows].mean()
    others |= {f"your edit at {name}": part[rows].mean() for name, part in out.edits.items()}
    return panels | text(out, "Source", shares, 1, others)


def citations(cited, state):
    count, words = len(cited.sources), "Words of the answer"
    statements = state.of("Statements") or list(range(len(cited.statements)))
    scores = cited.scores[statements].sum(0)
    others = {"All but the question, together": cited.without_all[statements].sum()}
    if state.of(words):
        ranked = sorted(cited.top(count, of=state.of(words)))
        scores, others = torch.tensor([one.score for one in ranked]), {}
    by_token = torch.tensor(cited.to_frame("by_token").score.to_numpy()).view(-1, count)
    lost = Numbers(by_token.sum(1), tokens=cited._target)
    if state.of("Sources"):
        values, total = by_token[:, state.of("Sources")], cited.scores[:, state.of("Sources")].sum()
        unsaid = total - values.sum()
        unsaid = {"minus what is in no statement": unsaid} if abs(unsaid) > 1e-4 else {}
        lost = Numbers(values.sum(1), total, unsaid, cited._target)
    lines = Spelled([f" {statement}" for statement in cited.statements])
    panels = {
        "Statements": Numbers(cited.support, tokens=lines, is_rate=True),
        "Sources": Numbers(scores, None, others, labels=[f"[{k}]" for k in range(count)]),
        words: lost,
    }
    if cited.boxes:
        panels["Image 0"] = Numbers(scores[:16])
    if len(cited.steps) > 1:
        steps = cited.between[statements, :-1].sum(0)
        panels["Earlier steps"] = named({f"({k})": part for k, part in enumerate(steps)})
    return panels


def qk(look, state):
    panels = {}
    for side, parts in (("query", look.by_query), ("key", look.by_key)):
        panels[f"What wrote the {side}"] = named(parts, look.score)
        values, title = getattr(look, f"{side}_tokens"), f"The {side}'s parts, by input token"
        panels |= text(look, title, values, look.score, {"bias": parts["bias"]})
    return panels


def leading(both):
    return {"heads": both.head_scores[0].numel() // 2, "tokens": 3}


def comparison(both, state):
    def square(frame):
        return Numbers(torch.tensor(frame.to_numpy()).flatten())

    panels = {"Rank correlation over all heads": square(both.correlations())}
    for unit, k in leading(both).items():
        table = both.table(unit)
        labels = [name if unit == "heads" else f"({name[0]})" for name in table.index]

        def outliers(first, second, unit=unit):
            return both.outliers(first, second, unit, 6)

        panels[f"Two methods' scores for the {unit}"] = Scatter(table, outliers, labels)
        panels[f"Overlap of the {k} largest {unit}"] = square(both.overlap(unit, k))
    return panels | {f"Heads by {name}": square(both.table()[name]) for name in both.table()}


def circuit(found, state):
    def totals(name):
        ends = {"Inputs": (found.upstream, "embed"), "Outputs": (found.downstream, "logits")}
        return {
            title: sum(edge.score for edge in edges(name, 10**6))
            for title, (edges, end) in ends.items()
            if name != end
        }

    edges = {f"{sender} → {receiver}": score for sender, receiver, score in found.top(300)}
    positions = "Each position's part of the gap, in the residual stream before each layer"
    return {
        "The strongest edges": Network(edges, totals),
        "Each head's whole effect": Numbers(found.heads.flatten()),
        positions: Numbers(found.by_position.flatten()),
    }


def circuit_test(test, state):
    sizes = [f"{count} of {test.total_edges} edges" for count in test.n_edges]
    return {"Faithfulness under counterfactual ablation": Numbers(test.faithfulness, labels=sizes)}


def graph(result, state):
    def totals(name):
        if name.startswith("token"):
            return {"Outputs": result.downstream(name).score.sum()}
        inputs = {"Inputs": result.upstream(name).score.sum()}
        if name == "objective":
            return inputs
        return inputs | {"Outputs": result.downstream(name).score.sum()}

    edges = {f"{row.sender} → {row.receiver}": row.score for row in result.edges.itertuples()}
    measured = result.nodes.dropna(subset="effect")
    effects = named(dict(zip(measured.name, measured.effect, strict=True)), is_partial=True)
    return {"Graph": Network(edges, totals), "Measured effect of zeroing each node": effects}


def between_tokens(result):
    return [edge for edge in result.edges() if edge.start[2] not in (0, edge.end[2])]


def routes(result, state):
    def totals(name):
        return {"Inputs": 1} if name.startswith("Layer") else {}

    tokens = [f"{token.strip()} ({k})" for k, token in enumerate(result.str_tokens)]
    edges = {}
    for edge in between_tokens(result):
        head, share = next(iter(result.heads_of(edge).items()))
        ends = f"{tokens[edge.start[2]]} → {tokens[edge.end[2]]}"
        edges[f"{ends}, layer {edge.end[1]} ({head}: {share:.2f})"] = edge.weight
    return {
        "Routes between tokens": Network(edges, totals),
        "Heads at the prediction": Numbers(result.attention[:, :, -1, 1:-1].sum(-1).flatten()),
    }


def quoted(words):
    return f"“{words.strip() or words}”"


def finding(result, sign):
    """The claims about the leading tokens with this sign, and about any term that has more."""
    ranked = result.leaders(lowest=sign < 0)
    best = max(0, sign * ranked[0].score)
    claims = [*(quoted(one.token) for one in ranked[:2]), ranked[0].score]
    if len(ranked) > 1:
        claims.append("each of")
    if not best:
        claims = ["No token that you wrote"]
    more = {name: part for name, part in beside_tokens(result).items() if sign * part > best}
    if more:
        name = max(more, key=lambda name: sign * more[name])
        claims += [f"More comes from {name}", more[name]]
    return claims


def preference(result):
    value = float(result.logit)
    winner = quoted(result.answer if value > 0 else result.incorrect)
    return [f"prefers {winner}", value, *finding(result, 1 if value > 0 else -1)]


def alti_logit_claims(why):
    value = objective(why)
    sign = 1 if value > 0 else -1
    if "difference" in why.info.derived:
        return ["differs by", value, *finding(why, sign)]
    if why.incorrect is not None:
        order = [why.answer, why.incorrect][::sign]
        return [f"Why {quoted(order[0])} over {quoted(order[1])}?", *preference(why)]
    if why.metric:
        return ["The log-probability is", value, *finding(why, 1)]
    probability = [] if why.probability is None else [float(why.probability)]
    side = "above the mean logit" if value > 0 else "below the mean logit"
    return [abs(value), side, *probability, *finding(why, sign)]


def attribution_claims(result):
    if "biases" in result.terms:
        return preference(result)
    (lowest, *_) = result.leaders(lowest=True)
    return finding(result, 1) + ([quoted(lowest.token), lowest.score] if lowest.score < 0 else [])


def citations_claims(cited):
    claims = []
    for one in cited.footnotes()[:2]:
        claims += [one.source, one.score]
    return claims or ["No source has a positive score"]


def qk_claims(look):
    claims = [float(look.score)]
    if look.against is not None:
        winner = look.src if look.score > 0 else look.against
        claims.append(f"prefers {quoted(look.str_tokens[winner])} ({winner})")
    for parts in (look.by_query, look.by_key):
        name = max(parts, key=lambda name: abs(parts[name]))
        claims += [f"from {name} (", parts[name]]
    return claims


def comparison_claims(both):
    claims = []
    for unit, k in leading(both).items():
        table = both.overlap(unit, k)
        shared = [table[a][b] for a, b in combinations(table, 2)]
        count = sum(share > 0.5 for share in shared)
        verdict = "partly" if count else "no"
        if count == len(shared):
            verdict = "yes"
        claims += [
            f"On the {k} largest {unit}, {verdict}",
            f"{min(shared):.0%}",
            f"{max(shared):.0%}",
        ]
        if len(shared) > 1:
            claims.append(f"{count} of {len(shared)} pairs")
    return claims


def circuit_claims(found):
    ((sender, receiver, score),) = found.top(1)
    verb = "lowers" if found.gap > 0 else "raises"
    return [verb, abs(float(found.gap)), f"{sender} → {receiver}", score]


def circuit_test_claims(test):
    return [f"With {test.n_edges[0]} of {test.total_edges} edges", float(test.faithfulness[0])]


def graph_claims(result):
    edges = result.upstream("objective")
    tokens = edges.score[edges.sender.str.startswith("token")].sum()
    numbers = result.objective, result.explained, tokens, result.rest, result.removed
    return [*map(float, numbers), *["The model prefers"] * bool(result.objective < 0)]


def routes_claims(result):
    into_last = (edge for edge in between_tokens(result) if edge.end[2] == result.pos)
    edge = max(into_last, key=lambda edge: edge.weight)
    head, share = next(iter(result.heads_of(edge).items()))
    return [f"in layer {edge.end[1]}", edge.weight, head, share]


KINDS = alti, alti_logit, alti_plus, attribution, citations, qk, comparison
PANELS = {panels.__name__: panels for panels in (*KINDS, circuit, circuit_test, graph, routes)}
CLAIMS = {
    "alti": lambda mix: finding(mix, 1),
    "alti_logit": alti_logit_claims,
    "alti_plus": lambda out: [float(out.share()[out.n_forced :].mean()), *finding(out, 1)],
    "attribution": attribution_claims,
    "citations": citations_claims,
    "qk": qk_claims,
    "comparison": comparison_claims,
    "circuit": circuit_claims,
    "circuit_test": circuit_test_claims,
    "graph": graph_claims,
    "routes": routes_claims,
}
