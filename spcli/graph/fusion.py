"""Which layers run as one step. The plan depends on the graph alone, never on what is tapped."""

from collections import defaultdict

from spcli.config import schema
from spcli.graph.binding import Graph, Node

Step = tuple[Node, ...]

# What a convolution's epilogue can do, in its order.
EPILOGUE = (schema.BatchNorm, schema.Add, schema.Activation)


def plan_steps(graph: Graph) -> list[Step]:
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes.values():
        for name in (*node.sources, *filter(None, [node.sites_of])):
            readers[name].append(node)

    fused: set[str] = set()
    by_last: dict[str, Step] = {}
    for node in graph.nodes.values():
        if node.name in fused:
            continue
        step = [node]
        for kind in EPILOGUE if isinstance(node.layer, schema.Weighted) else ():
            match readers[step[-1].name]:
                case [only] if isinstance(only.layer, kind) and len(only.sources) <= 2:
                    if only.name in fused:
                        break
                    step.append(only)
                    fused.add(only.name)
        by_last[step[-1].name] = tuple(step)
    # A step waits for its last layer's turn, by when its residual has been computed.
    return [by_last[name] for name in graph.nodes if name in by_last]
