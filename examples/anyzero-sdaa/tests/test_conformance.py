from anyzero.conformance import run


def test_the_backend_conforms() -> None:
    results = run("sdaa")
    assert results.passed, str(results)
