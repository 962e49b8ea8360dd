import pytest

from foldwise.cli import main


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def foldwise(capsys):
    """Runs a command in this process. Gives its output or, if it is to fail, its message."""

    def run(*arguments, status=0):
        found, captured = main([str(each) for each in arguments]), capsys.readouterr()
        assert found == status, captured.err
        return captured.err if status else captured.out

    return run
