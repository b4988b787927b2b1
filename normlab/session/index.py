"""Runs pip and uv against one package index: the one that pip is set to use."""

import ast
import os
import subprocess
import sys
from pathlib import Path

from normlab.core.errors import UsageError
from normlab.core.privacy import scrub

PIP_SECONDS = 300
# Any other setting, such as `user`, `quiet` or `constraint`, is about the user's own installs.
_ABOUT_THE_INDEX = (
    "index-url",
    "extra-index-url",
    "find-links",
    "no-index",
    "trusted-host",
    "cert",
    "client-cert",
    "proxy",
    "timeout",
    "default-timeout",
    "keyring-provider",
    "cache-dir",
    "no-cache-dir",
)
_UV_NAMES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}
_UV_SOURCES = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")


def _run(
    tool: str, arguments: list[str], environment: dict[str, str], text: str = "", seconds: int | None = None
) -> str:
    command = [sys.executable, "-m", tool, *arguments]
    try:
        done = subprocess.run(
            command, env=environment, input=text, capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"the package index gave no answer within {seconds} s") from None
    if done.returncode:
        raise UsageError(f"{tool} failed: {scrub(' '.join(done.stderr.split()))[-400:]}")
    return done.stdout


def settings() -> dict[str, str]:
    """From pip's files and variables. uv's index counts only where pip is given none."""
    plain = {"PIP_QUIET": "0", "PIP_VERBOSE": "0", "PIP_USER": "0"}
    lines = _run("pip", ["config", "list"], os.environ | plain).splitlines()
    listed = {name: value for name, _, value in (line.partition("=") for line in lines)}
    found = {"index-url": os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL") or ""}
    for section in ("global", "install", ":env:"):  # each overrides those before it
        names = (name for name in _ABOUT_THE_INDEX if f"{section}.{name}" in listed)
        found |= {name: ast.literal_eval(listed[f"{section}.{name}"]) for name in names}
    return {name: " ".join(value.split()) for name, value in found.items() if value}


def pip(*arguments: str) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    environment |= {f"PIP_{name.upper().replace('-', '_')}": value for name, value in settings().items()}
    environment["PIP_CONFIG_FILE"] = os.devnull  # pip then reads no file at all
    options = ["--disable-pip-version-check", "--no-color", "--no-input", "--retries", "1"]
    return _run("pip", [*options, *arguments], environment, seconds=PIP_SECONDS)


def uv(*arguments: str, text: str = "") -> str:
    given = settings()
    environment = {name: value for name, value in os.environ.items() if name not in _UV_SOURCES}
    environment |= {variable: given[name] for name, variable in _UV_NAMES.items() if name in given}
    # pip passes over a folder that does not exist, where uv would stop.
    links = [link for link in given.get("find-links", "").split() if "://" in link or Path(link).exists()]
    options = [f"--find-links={link}" for link in links]
    options += ["--no-index"] * (given.get("no-index", "").lower() in ("1", "true", "yes", "on"))
    options += ["--index-strategy", "unsafe-best-match"]  # as pip does, it looks in every index
    # A notebook's kernel sets FORCE_COLOR, and the output is parsed.
    return _run("uv", ["--quiet", "--no-config", "--color", "never", *arguments, *options], environment, text)
