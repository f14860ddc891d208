import pytest

from kernelproof._errors import InputError
from kernelproof._running.cases import plan
from kernelproof._schema.load import load_contract
from support.running import small_contract


def test_a_contract_that_names_its_probes_runs_those_and_its_bank_cases(tmp_path):
    contract = load_contract(small_contract(tmp_path, "kv_store", 'probes = ["ties"]'))
    assert [case.id.split("-tokens")[0] for case in plan(contract, 1, 0)] == ["bank-00", "probe-ties"]


def test_a_misspelt_probe_is_refused(tmp_path):
    with pytest.raises(InputError, match="probes: 'tie' is unknown here; did you mean ties"):
        load_contract(small_contract(tmp_path, "kv_store", 'probes = ["tie"]'))
