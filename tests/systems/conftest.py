import pytest
from support.command import stagelm
from support.data import staged_project


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    return staged_project(tmp_path_factory.mktemp("project")).parent


@pytest.fixture(scope="session")
def alone(project, tmp_path_factory):
    """The project's run, by one process."""
    run = tmp_path_factory.mktemp("alone") / "run"
    stagelm("fit", "--config=config.yaml", f"--run_dir={run}", cwd=project).ok()
    return run
