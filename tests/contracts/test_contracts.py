"""The contract suite: one test for each contract and kernel."""


def test_contract(check_contract):
    check_contract()
