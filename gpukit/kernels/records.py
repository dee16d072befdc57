"""Where each state of each bin lies in the device's memory."""

from gpukit.kernels.rows import INDEX, buffers_read
from gpukit.kernels.states import Layout, State
from gpukit.kernels.words import join_words
from gpukit.shader.values import Value, parameter, read

# The states that one kernel takes. More would spill registers and be slow to compile.
MAX_RECORD_BYTES = 256


class Records:
    """Buffers with a record for each bin, laid out as states are added. Equal states are kept once.

    A state is late if its rows read another, which a pass over the table must then fill first.
    """

    def __init__(self, name: str, most_bytes: int = MAX_RECORD_BYTES) -> None:
        self._name, self._most_bytes = name, min(most_bytes, MAX_RECORD_BYTES)
        self._early: dict[str, list[State]] = {}
        self.late: dict[str, list[State]] = {}
        self._places: dict[State, tuple[str, range]] = {}

    def __contains__(self, state: State) -> bool:
        return state in self._places

    @property
    def buffers(self) -> dict[str, tuple[State, ...]]:
        """Each buffer's states, in the order in which they must be filled."""
        return {name: tuple(states) for name, states in (self._early | self.late).items()}

    def add(self, state: State, at: Value = INDEX) -> list[Value]:
        """The state's cells, for the bin `at`."""
        if state not in self._places:
            self._places[state] = self._place(state)
        name, place = self._places[state]
        if state.is_wide:
            name = f"{name}_wide"
            return [join_words(*read(name, at * parameter(f"{name}_width") + place[0], 2))]
        return [read(name, at * parameter(f"{name}_width") + cell)[0] for cell in place]

    def _place(self, state: State) -> tuple[str, range]:
        reads = set(buffers_read([state.when, *state.operand]) if self._early else ())
        stage = self._early if reads.isdisjoint(self._early | self.late) else self.late
        name = next(reversed(stage), None)
        if name is None or name in reads or Layout.of([*stage[name], state]).nbytes > self._most_bytes:
            name = f"{self._name}{len(self._early) + len(self.late)}"
        stage.setdefault(name, []).append(state)
        return name, Layout.of(stage[name]).places[state]
