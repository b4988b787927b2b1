"""Fetching releases, whatever the user has set pip and uv to do. The index is a folder of wheels."""

import subprocess
import sys
from pathlib import Path

import pytest

from normlab import UsageError
from normlab.session import index
from normlab.session.releases import liger_has, provide_liger, published


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    download = ["download", "--quiet", "--no-deps", "-d", folder, "liger-kernel==0.5.10"]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    return folder


@pytest.fixture
def own_index(wheels, tmp_path, monkeypatch):
    """Set in pip's file alone, where uv would never look."""
    settings = tmp_path / "pip.conf"
    settings.write_text(f"[global]\nno-index = true\nfind-links =\n {wheels}\n {tmp_path / 'gone'}\n")
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(settings))
    monkeypatch.setenv("NORMLAB_CACHE", str(tmp_path / "cache"))
    published.cache_clear()
    yield settings
    published.cache_clear()


def test_settings_for_the_users_own_installs_do_not_break_a_fetch(own_index, tmp_path, monkeypatch):
    (tmp_path / "pins.txt").write_text("liger-kernel==0.1.0\n")
    own_index.write_text(f"{own_index.read_text()}quiet = 2\n[install]\nrequire-hashes = true\n")
    for name, value in {
        "USER": 1,
        "QUIET": 1,
        "PREFIX": tmp_path,
        "CONSTRAINT": tmp_path / "pins.txt",
    }.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))
    version, folder = provide_liger("liger", use_installed=False)
    assert version == "0.5.10" and Path(folder, "liger_kernel", "ops", "rope.py").is_file()


def test_a_failed_fetch_gives_pips_own_error(own_index, tmp_path, monkeypatch):
    (tmp_path / "liger_kernel-0.5.9-py3-none-any.whl").write_text("cut short")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(UsageError, match="Liger 0.5.9 cannot be installed; pip failed: .*is invalid"):
        provide_liger("liger==0.5.9", use_installed=False)


def test_a_damaged_release_is_fetched_again(own_index):
    folder = Path(provide_liger("liger==0.5.10", use_installed=False)[1])
    kernel = folder / "liger_kernel" / "ops" / "rope.py"
    whole = kernel.read_bytes()
    for damage in (kernel.unlink, lambda: kernel.write_bytes(bytes(len(whole)))):
        damage()
        provide_liger("liger==0.5.10", use_installed=False)
        assert kernel.read_bytes() == whole
    assert liger_has("liger==0.5.10", "rope") and not liger_has("liger==0.5.10", "softmax")


def test_uv_uses_the_index_that_pip_uses(own_index, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "another").as_uri())
    resolved = index.uv("pip", "compile", "-", "--no-deps", "--python", sys.executable, text="liger-kernel")
    assert "liger-kernel==0.5.10" in resolved and published("liger-kernel") == ("0.5.10",)
