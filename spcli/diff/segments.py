"""The layers between a tensor and the nearest tensors that both sides have."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from spcli.engine.binding import Graph
from spcli.ops.bounds import Curved
from spcli.ops.layer import Node


@dataclass(frozen=True)
class Segment:
    graph: Graph
    nodes: tuple[Node, ...]

    @classmethod
    def ending_at(cls, graph: Graph, name: str, held: Collection[str]) -> "Segment":
        needed, pending = {name}, [name]
        while pending:
            for source in graph.nodes[pending.pop()].sources:
                if source in graph.nodes and source not in held and source not in needed:
                    needed.add(source)
                    pending.append(source)
        return cls(graph, tuple(node for node in graph.nodes.values() if node.name in needed))

    @property
    def last(self) -> Node:
        return self.nodes[-1]

    @property
    def names(self) -> list[str]:
        return [node.name for node in self.nodes]

    @property
    def sources(self) -> list[str]:
        """The tensors whose values it reads."""
        own = {node.name for node in self.nodes}
        return list(dict.fromkeys(s for n in self.nodes for s in n.sources if s not in own))

    @property
    def inputs(self) -> list[str]:
        """Also those whose sites it returns to."""
        own = {None, *(node.name for node in self.nodes)}
        undone = (str(node.sites_of) for node in self.nodes if node.sites_of not in own)
        return list(dict.fromkeys([*self.sources, *undone]))

    @property
    def weighted(self) -> list[Node]:
        return [node for node in self.nodes if node.is_weighted]

    @property
    def is_one_chain(self) -> bool:
        """Whether each value is one sum of products, and so has a useful bound."""
        depth: dict[str, int] = {}
        for node in self.nodes:
            before = max(depth.get(source, 0) for source in node.sources)
            depth[node.name] = before + node.is_weighted
        curved = any(is_curved(node) for node in self.nodes[:-1])
        return depth[self.last.name] <= 1 and not curved

    @property
    def matrices(self) -> list[str]:
        """The keys of the weights that a precision applies to."""
        return [f"{node.name}.weight" for node in self.weighted]

    @cached_property
    def own_graph(self) -> Graph:
        specs = self.graph.specs | {node.name: node.output for node in self.nodes}
        return Graph(specs, {node.name: node for node in self.nodes})

    def replacing(self, old: Node, new: Sequence[Node]) -> "Segment":
        index = self.names.index(old.name)
        return Segment(self.graph, (*self.nodes[:index], *new, *self.nodes[index + 1 :]))


def is_curved(node: Node) -> bool:
    return isinstance(node.layer.error_bound(node), Curved)
