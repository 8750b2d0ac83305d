"""Prompts as a tree, in which tokens that they start with in common are one node."""

from gps_metrics.engine.request import Prompt

_ROOT = -1


class PrefixTree:
    """Nodes are numbered from 0, in the order in which they were added."""

    def __init__(self) -> None:
        self._child: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self._child)

    @property
    def tokens(self) -> list[int]:
        """Each node's token."""
        return [token for _, token in self._child]

    def add(self, prompt: Prompt) -> list[int]:
        """The node of each of the prompt's tokens."""
        nodes = self.find(prompt)
        for token in prompt[len(nodes) :]:
            parent = nodes[-1] if nodes else _ROOT
            nodes.append(len(self))
            self._child[parent, token] = nodes[-1]
        return nodes

    def find(self, prompt: Prompt) -> list[int]:
        """The nodes of as much of the prompt's start as the tree has."""
        nodes, node = [], _ROOT
        for token in prompt:
            if (child := self._child.get((node, token))) is None:
                break
            nodes.append(node := child)
        return nodes
