"""Write a network in Graphviz's DOT language."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich.cells import cell_len

from . import text
from .colours import RULE, of_kind
from .network import Arrow, Network, Node
from .panels import thickness

# In points, which are drawn as pixels. Text is monospaced, so that its size is known with no font.
FONT_SIZE, LINE_HEIGHT, INCH = 12, 14, 72
_CHARACTER, _PADDING = 7.3, 8
_FONT = {"fontname": "monospace", "fontsize": FONT_SIZE}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


@dataclass(frozen=True)
class Dot:
    """Writes a network's shown edges. Each drawn thing has an `id` by which to find it later."""

    network: Network
    # Without text, each label is a blank of its size. Graphviz then loads no font, so the layout
    # is the same on every machine.
    has_text: bool = True

    def source(self, left_out: Collection[str] = ()) -> str:
        """Return the graph for the program `dot`, without the edges that have these ids."""
        spacing = {"nodesep": 0.17, "ranksep": 0.5}
        if self.network.tokens:  # It has a row for each layer, and a post between two columns.
            spacing = {"nodesep": 0.2, "ranksep": 0.34}
        statements = [*map(self._node, self.nodes), *self._groups()]
        if self.network.tokens:
            statements += self._columns()
        statements += [edge for id, edge in self.edges.items() if id not in left_out]
        # The default ranking keeps each group compact, but fails if groups feed each other.
        newrank = str(self._has_circular_groups()).lower()
        return _digraph(statements, rankdir="BT", newrank=newrank, **spacing)

    def for_router(self, places: Mapping[str, str], edges: Iterable[str]) -> str:
        """Return the graph with only some edges, and with each node fixed where `places` says."""
        statements = [self._node(id, pos=places[id]) for id in self.nodes]
        statements += [self.edges[id] for id in edges]
        # The router gives up if two nodes' margins touch, so `esep` is below half of `nodesep`.
        return _digraph(statements, layout="nop2", splines="true", esep="+5", notranslate="true")

    @functools.cached_property
    def nodes(self) -> dict[str, Node]:
        """The drawn nodes, by id."""
        return {f"node{k}": node for k, node in enumerate(self.network.drawn_nodes())}

    @functools.cached_property
    def arrows(self) -> dict[str, Arrow]:
        """The drawn arrows, by id."""
        shown = self.network.arrows[: self.network.shown]
        return {f"arrow{k}": arrow for k, arrow in enumerate(shown)}

    @functools.cached_property
    def groups(self) -> dict[str, str]:
        """The names of the groups that have a drawn node, by id."""
        names = dict.fromkeys(node.group for node in self.nodes.values() if node.group)
        return {f"group{k}": name for k, name in enumerate(names)}

    @functools.cached_property
    def edges(self) -> dict[str, str]:
        """The statement of each arrow and of each piece of a stream, by id."""
        edges = {id: self._arrow(id, arrow) for id, arrow in self.arrows.items()}
        in_order = sorted(self.nodes.values(), key=lambda node: (node.position, node.layer))
        for k, (below, above) in enumerate(pairwise(in_order)):
            if self.network.has_streams and below.position == above.position:
                attributes = _attributes(id=f"stream{k}", color=RULE, dir="none", weight=100)
                edges[f"stream{k}"] = f"{self._path([below, above])} {attributes}"
        return edges

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        """Each node's name in DOT, by its own name."""
        return {
            node.name: _quoted(node.name if self.has_text else id)
            for id, node in self.nodes.items()
        }

    def _has_circular_groups(self) -> bool:
        """Tell whether a path leaves a group and enters it again."""
        import networkx

        owners = {node.name: node.group or id for id, node in self.nodes.items()}
        pairs = ((owners[a.sender], owners[a.receiver]) for a in self.arrows.values())
        between = networkx.DiGraph([(a, b) for a, b in pairs if a != b])
        return bool(self.groups) and not networkx.is_directed_acyclic_graph(between)

    def _path(self, nodes: Iterable[Node]) -> str:
        return " -> ".join(self._names[node.name] for node in nodes)

    def _label(self, words: str) -> str:
        if self.has_text or not words:
            return _quoted(words)
        size = f'width="{_width([words])}" height="{LINE_HEIGHT}"'
        return f'<<table border="0" cellpadding="0" {size}><tr><td></td></tr></table>>'

    def _node(self, id: str, **others: object) -> str:
        node = self.nodes[id]
        attributes = _attributes(
            f"label={_quoted(*node.lines) if self.has_text else _quoted()}",
            id=id,
            width=round(_width(node.lines) / INCH, 3),
            height=round((LINE_HEIGHT * len(node.lines) + _PADDING) / INCH, 3),
            fillcolor=node.fill,
            penwidth=2 if node.is_group else 1,
            **others,
        )
        return f"{self._names[node.name]} {attributes}"

    def _arrow(self, id: str, arrow: Arrow) -> str:
        ends = [self.network.nodes[arrow.sender], self.network.nodes[arrow.receiver]]
        # A group stands at its last member, so its edges may point down. Graphviz would lift their
        # receivers, so such an edge is written the other way round.
        rising = sorted(ends, key=lambda node: (node.layer, node.position))
        width = thickness(arrow.weight)
        attributes = _attributes(
            # A plain label would get a row of its own, in which `dot` packs a group's nodes tight.
            f"xlabel={self._label(arrow.mark)}",
            id=id,
            score=f"{arrow.value:.6g}",
            dir="forward" if rising == ends else "back",
            weight=1 + round(8 * abs(arrow.weight)),  # A heavier edge is drawn straighter.
            color=of_kind(arrow.kind),
            style="dashed" if arrow.weight < 0 else "solid",
            penwidth=round(width, 2),
            arrowsize=round(0.55 + 0.07 * width, 2),
        )
        return f"{self._path(rising)} {attributes}"

    def _groups(self) -> Iterator[str]:
        """Yield a cluster for each named group."""
        for id, group in self.groups.items():
            members = (self._names[n.name] for n in self.nodes.values() if n.group == group)
            look = {"style": "rounded", "color": RULE, "labelloc": "b", "labeljust": "l"}
            attributes = _attributes(f"label={self._label(title(group))}", id=id, **look)
            yield f"subgraph cluster_{id} {{ graph {attributes} {' '.join(members)} }}"

    def _columns(self) -> Iterator[str]:
        """Yield the statements that put each layer in a row, and each position in a column.

        Graphviz has rows but no columns. So an invisible fence runs up each side of each column,
        with a post in each row, and invisible edges keep each node between its column's posts.
        """
        layers = sorted({node.layer for node in self.nodes.values()})
        positions = sorted({node.position for node in self.nodes.values()})

        def post(side: int, layer: int) -> str:
            return f'"&{side},{layer}"'  # No node has such a name, since `_quoted` escapes "&".

        yield "subgraph fences {"
        yield '  node [label="", shape=point, width=0, style=invis, class=post] edge [style=invis]'
        for side in range(len(positions) + 1):
            for below, above in pairwise(layers):
                rows = 2 if below < 0 else 1  # Many edges leave the tokens, and they need room.
                yield f"  {post(side, below)} -> {post(side, above)} [weight=1000, minlen={rows}]"
        for layer in layers:
            in_layer = [node for node in self.nodes.values() if node.layer == layer]
            row = [post(0, layer)]
            for side, position in enumerate(positions, 1):
                row += [self._names[node.name] for node in in_layer if node.position == position]
                row.append(post(side, layer))
            yield f"  {{ rank=same {' -> '.join(row)} }}"
        yield "}"


def title(group: str) -> str:
    """Return the text on a group's frame."""
    return text.clipped(group, 40)


def title_width(group: str) -> int:
    return _width([title(group)])


def _digraph(statements: Iterable[str], **options: object) -> str:
    defaults = [
        f"graph {_attributes(**options, **_FONT)}",
        f"node {_attributes(shape='box', style='rounded,filled', margin=0.02, **_FONT)}",
        f"edge {_attributes(**_FONT)}",
    ]
    return "digraph {\n" + "".join(f"  {line}\n" for line in (*defaults, *statements)) + "}\n"


def _quoted(*lines: object) -> str:
    """Return a DOT string in which Graphviz finds no escape, entity or markup."""
    return '"' + "\\n".join(text.visible(str(line)).translate(_ESCAPES) for line in lines) + '"'


def _attributes(*written: str, **values: object) -> str:
    """Return a list of attributes, of which some are written in DOT already."""
    pairs = [*written, *(f"{name}={_quoted(value)}" for name, value in values.items())]
    return f"[{', '.join(pairs)}]"


def _width(lines: Sequence[str]) -> int:
    return math.ceil(_CHARACTER * max(cell_len(text.visible(line)) for line in lines)) + _PADDING
