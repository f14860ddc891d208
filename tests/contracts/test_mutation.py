"""The mutation suite: one test for each contract. It runs when selected, with `pytest -m mutation`."""


def test_mutation(check_mutation):
    check_mutation()
