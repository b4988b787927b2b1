"""`pytest --normlab`. Pytest loads this in every run, so nothing else is imported without that flag."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("normlab")
    group.addoption(
        "--normlab",
        action="store_true",
        help="poison fresh memory, and fail a test whose Triton kernels stray, race, "
        "leave memory unwritten or are lost by the compiler. With no GPU, emulate one",
    )
    group.addoption(
        "--normlab-allow",
        metavar="KIND,...",
        action="append",
        default=[],
        help="kinds of fault that fail no test",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may ask for a GPU as it is imported."""
    if early_config.known_args_namespace.normlab:
        from normlab.studies import testing

        testing.prepare()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "normlab_allow(*kinds): kinds of fault that do not fail this test")
    if config.getoption("normlab"):
        from normlab.studies import testing

        testing.prepare()
        config.pluginmanager.register(testing.Checks(config.getoption("normlab_allow")))
