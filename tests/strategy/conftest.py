from pathlib import Path

import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Saves text or bytes as s.yaml in the working directory, so that messages start with s.yaml:LINE."""
    monkeypatch.chdir(tmp_path)

    def write(content):
        Path("s.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return "s.yaml"

    return write
