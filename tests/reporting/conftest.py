import pytest

from kernelproof._model.environment import Environment
from kernelproof.fixtures._units import Unit
from support.reports import HOSTILE, Case, Outcome, all_formats, night


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    """The text of each format, from a store in which every name and message is hostile."""
    store = tmp_path_factory.mktemp("hostile") / "store.db"
    units = [Unit("matrix", f"{HOSTILE}{i}", i, None, HOSTILE) for i in range(4)]
    for number, verdict in enumerate(("pass", "fail")):
        text = f"{HOSTILE}{number}"
        cases = [Case(0, verdict, message=text), Case(HOSTILE, verdict, message=text)]
        cases += [Case(1, "skipped", message=text), Case(2, "fail", message=text, known=True)]
        night(
            store,
            text,
            Outcome(cases, HOSTILE, HOSTILE, diagnosis=text, contract_hash=text, units=units),
            Outcome([], HOSTILE, "absent", reason=text, units=units),
            campaign=HOSTILE,
            machine=Environment(text, text, text, {text: text}),
            bank=HOSTILE,
            notices=[text],
            finished=not number,
        )
    return all_formats(store)[1]
