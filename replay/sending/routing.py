"""The choice of a replica for each request as it leaves."""

from collections import deque


class Routing:
    def __init__(self, replicas: int) -> None:
        self._alive = deque(range(replicas))

    def choose(self) -> int:
        self._alive.rotate(-1)
        return self._alive[-1]

    def remove(self, replica: int) -> None:
        self._alive.remove(replica)
