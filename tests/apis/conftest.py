import pytest

from .helpers import create_images, train_tiny


@pytest.fixture(autouse=True)
def _use_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr('mmengine.runner.runner.collect_env', dict)  # slower than these runs


@pytest.fixture(scope='session')
def birds(tmp_path_factory):
    """(data directory, training result) of 24 training and 6 held-out images. Read-only."""
    root = tmp_path_factory.mktemp('birds')
    data = create_images(root / 'private' / 'birds', seed=0)
    return data, train_tiny(data, root / 'run')
