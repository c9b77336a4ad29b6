"""`torch_npu.npu`'s graphs. They freeze attention's lists, and wait until they are given anew."""

from contextlib import contextmanager

from tests.worker.backends.accelerators.runtime_stand_in import Graph, capture

_LISTS = {"actual_seq_lengths", "actual_seq_lengths_kv", "actual_seq_qlen", "actual_seq_kvlen"}

graph_pool_handle = object


class NPUGraph:
    def __init__(self):
        self.recording = Graph()
        self.auto_dispatch_capture = False
        self._waiting = set()  # which of a replay and its update have come

    def update(self, cpu_update_input):
        """As in torch-npu, a name that the call was not given is passed over."""
        assert self.auto_dispatch_capture
        for kwargs, given in zip(self._attentions(), cpu_update_input, strict=True):
            assert given.keys() <= _LISTS
            kwargs.update({name: list(given[name]) for name in given.keys() & kwargs.keys()})
        self._meet("update")

    def replay(self):
        self._meet("replay")

    def _meet(self, what):
        assert what not in self._waiting, f"a second {what}, while the graph waits for the other"
        self._waiting.add(what)
        needed = {"replay", "update"} if self.auto_dispatch_capture and self._attentions() else None
        if self._waiting >= (needed or {"replay"}):
            self._waiting.clear()
            self.recording.replay()

    def _attentions(self):
        return [
            kwargs
            for operation, _, kwargs, _ in self.recording.calls
            if "fused_infer_attention" in getattr(operation, "__name__", "")
        ]


@contextmanager
def graph(npu_graph, pool=None, auto_dispatch_capture=False, capture_error_mode="global"):
    npu_graph.auto_dispatch_capture = auto_dispatch_capture
    with capture(npu_graph.recording, pool):
        yield
