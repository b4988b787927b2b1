"""Tells when a rendered run is out of date."""

import hashlib
import os
from pathlib import Path
from typing import Any

from normlab.core.cache import cache_folder
from normlab.core.targets import is_liger
from normlab.params.parameters import parse
from normlab.session.environments import exact_release
from normlab.session.releases import provide_liger
from normlab.session.sources import own_fingerprint
from normlab.studies.version_map import chosen_releases
from normlab.workbook.batch import Run, declared_parameters


def _targets(parameters: dict[str, Any]) -> list[str]:
    roles = "target", "targets", "reference", "example", "model_file", "baseline_file"
    named = [parameters.get(name) for name in roles]
    named += [
        f"liger=={parameters[name]}" for name in ("liger_version", "fixed_version") if parameters.get(name)
    ]
    named += [peer for peer in parse("peers", parameters.get("peers")) if is_liger(peer)]
    return list(parse("targets", named)) if any(named) else []


def _scanned_releases(parameters: dict[str, Any]) -> list[str]:
    """What `all`, `newest` and 2.9 mean changes whenever a release comes out."""
    ligers = parameters.get("liger_versions") or parameters.get("liger")
    names = "torch_versions", "layer_norm_torch_versions"
    torches = [version for name in names for version in parse(name, parameters.get(name))]
    return [*chosen_releases(parse("liger_versions", ligers) if ligers else ()), *map(exact_release, torches)]


def loaded_files(folder: Path, name: str) -> Path:
    """The list of the files that a run's workers loaded. It has this machine's paths, so it stays here."""
    return cache_folder("loaded") / hashlib.sha256(bytes(folder.resolve() / name)).hexdigest()[:24]


def run_fingerprint(run: Run, environment: dict[str, Any]) -> str:
    """Covers all that could change the run's results, but for `loaded_files`.

    A Liger release that cannot be had is refused here.
    """
    parameters = declared_parameters(run.notebook) | run.parameters
    sources = [
        provide_liger(target, use_installed=True)[0] for target in _targets(parameters) if is_liger(target)
    ]
    sources += _scanned_releases(parameters)
    if file := parse("input_file", parameters.get("input_file")):
        sources.append(f"{os.stat(file).st_size} {os.stat(file).st_mtime_ns}")
    stack = [environment[key] for key in ("device", "torch", "triton", "python")]
    content = run.notebook.read_bytes(), sorted(parameters.items()), sources, stack, own_fingerprint()
    return hashlib.sha256(repr(content).encode()).hexdigest()[:24]
