"""A Minari data set on this machine, an episode at a time. Nothing is downloaded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Text

from dqn_core.datasets.table import NEXT, Block, DataTable, Rows, Selection
from dqn_core.envs.spaces import MASK, Space, Spaces
from dqn_core.errors import InputError, suggest
from dqn_core.extras import import_extra

MINARI = "minari:"
_STEP_ARRAYS = ("actions", "rewards", "terminations", "truncations")


class MinariTable(DataTable):
    states_its_length = True

    def __init__(self, reference: str) -> None:
        super().__init__(reference, {})
        minari, name = import_extra("minari", "minari", reference), reference.removeprefix(MINARI).strip()
        with self._reading():
            try:
                self._dataset = minari.load_dataset(name, download=False)
            except FileNotFoundError:
                raise InputError(
                    f"There is no Minari data set '{name}' on this machine. Fetch it with `minari download {name}`."
                    + suggest(name, minari.list_local_datasets())
                ) from None
            self.spaces = Spaces(_without_text(self._dataset.observation_space), self._dataset.action_space)
            self._parts = self.spaces.parts
            if not len(self._dataset):
                raise InputError(f"{reference} has no episodes.")
            self.dtypes = {name: values.dtype for name, values in self._columns(self._dataset[0]).items()}

    def read(self, roles: Mapping[str, Selection]) -> Iterator[Rows]:
        with self._reading():
            for episode in self._dataset.iterate_episodes():
                if len(episode):
                    yield Rows(self._columns(episode), np.arange(len(episode)), episode.id)

    def place(self, row: int, stream: int, name: str) -> str:
        return f"{super().place(row, stream, name)} in episode {stream}"

    def _columns(self, episode: Any) -> Block:
        seen = {name: np.asarray(part.pick(episode.observations)) for name, part in self._parts.items()}
        if len(masks := (episode.infos or {}).get("action_mask", ())) == len(episode) + 1:
            seen.setdefault(MASK, np.asarray(masks))
        steps = {name: np.asarray(getattr(episode, name)) for name in _STEP_ARRAYS}
        for name, values in (seen | steps).items():
            if len(values) != (wanted := len(episode) + (name in seen)):
                raise InputError(
                    f"{self.label}: episode {episode.id} has {len(episode)} rewards, so '{name}' needs {wanted} rows, "
                    f"but has {len(values)}." + (" An episode ends with its final observation." if name in seen else "")
                )
        return {
            **{name: values[:-1] for name, values in seen.items()},
            **{NEXT + name: values[1:] for name, values in seen.items()},
            **steps,
        }

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (AssertionError, ImportError, LookupError, OSError, TypeError, ValueError) as error:
            raise InputError(f"{self.label} cannot be read: {type(error).__name__}: {error}") from None


def _without_text(space: Space) -> Space:
    """A space without its Text parts, such as Minigrid's missions, which no network here takes."""
    if not isinstance(space, Dict):
        return space
    return Dict([(key, _without_text(inner)) for key, inner in space.items() if not isinstance(inner, Text)])
