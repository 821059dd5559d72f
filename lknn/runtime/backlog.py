"""The backlog shows the Dask scheduler how much work waits, so that an adaptive cluster grows."""

import uuid

from distributed import Client, Future

# No worker has this resource, so a placeholder never runs.
_NO_WORKER = {"lknn-backlog": 1}
_MOST_PLACEHOLDERS = 10_000


class Backlog:
    """A backlog keeps placeholder tasks at the scheduler for work that the driver still holds.

    An adaptive cluster sizes itself by the tasks that wait at its scheduler, and by how long
    earlier tasks of the same name took.
    """

    def __init__(self, client: Client, name: str) -> None:
        self._client, self._name = client, name
        self._placeholders: list[Future] = []

    def show(self, count: int) -> None:
        """Add or release placeholders until there are `count` of them, up to a limit."""
        count = min(count, _MOST_PLACEHOLDERS)
        while len(self._placeholders) > count:
            self._placeholders.pop().release()
        if missing := range(count - len(self._placeholders)):
            keys = [f"{self._name}-{uuid.uuid4().hex}" for _ in missing]
            self._placeholders += self._client.map(int, missing, key=keys, resources=_NO_WORKER)

    def __enter__(self) -> "Backlog":
        return self

    def __exit__(self, *error: object) -> None:
        self.show(0)
