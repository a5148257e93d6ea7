"""A tree of tokens, each with a slot in the key-value store. Sequences that agree share their nodes."""

from collections import OrderedDict


class Node:
    __slots__ = ("children", "parent", "slot", "token", "users")

    def __init__(self, parent: "Node | None" = None, token: int = -1, slot: int = -1) -> None:
        self.parent, self.token, self.slot = parent, token, slot
        self.children: dict[int, Node] = {}
        self.users = 0


class Path:
    """One sequence's hold on the tree: from `root` down to `tip`."""

    def __init__(self, root: Node) -> None:
        self.tip = root
        self.slots: list[int] = []


class PrefixCache:
    """Nodes that no sequence holds stay until their slot is needed, the longest unused going first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._never_used = 0
        # A child always stands before its parent here, so the first entry is a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    def follow(self, path: Path, tokens: list[int]) -> None:
        """Extends the path over as many further tokens as are cached."""
        while len(path.slots) < len(tokens) and (child := path.tip.children.get(tokens[len(path.slots)])):
            self._hold(path, child)

    def grow(self, path: Path, token: int) -> bool:
        """Adds a node that the caller must compute. False where every slot is held."""
        if self._never_used < self.capacity:
            slot = self._never_used
            self._never_used += 1
        elif self._idle:
            evicted, _ = self._idle.popitem(last=False)
            assert evicted.parent
            del evicted.parent.children[evicted.token]
            slot = evicted.slot
        else:
            return False
        node = path.tip.children[token] = Node(path.tip, token, slot)
        self._hold(path, node)
        return True

    def release(self, path: Path) -> None:
        """Lets go of the whole path, which is then empty and can be followed again."""
        while path.tip.parent:
            path.tip.users -= 1
            if not path.tip.users:
                self._idle[path.tip] = None
            path.tip = path.tip.parent
        path.slots = []

    def _hold(self, path: Path, node: Node) -> None:
        self._idle.pop(node, None)
        node.users += 1
        path.tip = node
        path.slots.append(node.slot)
