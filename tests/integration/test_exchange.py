"""Outcomes reach rank 0 through a store that outlives each attempt of the job."""

import threading

from torch.distributed import TCPStore

from memleak.analysis.ranks import Outcome
from memleak.capture.records import Cause, Ending
from memleak.model.results import Result
from memleak.supervisor.exchange import Exchange


def test_nodes_that_count_their_restarts_differently_find_each_other_in_each_attempt(monkeypatch):
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port}
    for name, value in (variables | {"TORCHELASTIC_USE_AGENT_STORE": True}).items():
        monkeypatch.setenv(name, str(value))

    def attempt(name, code):
        exchanges, codes, reported = [], [], []
        for rank in (0, 1):
            monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(rank))
            exchanges.append(Exchange(rank, 20, lambda: False))
        outcome = Outcome(Result(name, "pass"), Ending(Cause.ITSELF))
        other = threading.Thread(target=lambda: codes.append(exchanges[1].share(outcome, None)), daemon=True)
        other.start()
        codes.append(exchanges[0].share(outcome, lambda outcomes: reported.extend(outcomes) or code))
        other.join(20)
        return codes, [(one.result.name, one.result.verdict) for one in reported]

    assert attempt("first", 1) == ([1, 1], [("first", "pass")] * 2)
    assert attempt("second", 0) == ([0, 0], [("second", "pass")] * 2)
