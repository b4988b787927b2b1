"""An audit's time over that of one plain compile and step: python benchmarks/audit_cost.py NAME ...

NAME is a function in llamas.py. Each side is a whole new process, with empty compile caches.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import normlab as nl
from normlab.report.records import hardware

HERE = Path(__file__).parent
PLAIN = """
import sys, torch
sys.path.insert(0, {folder!r})
import llamas
model, batch = llamas.{name}(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
torch.compile(model)(**batch).loss.backward()
"""


def seconds_and_exit_code(*arguments: str) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TRITON_CACHE_DIR": f"{folder}/triton"}
        started = time.monotonic()
        done = subprocess.run([sys.executable, *arguments], env=os.environ | caches, capture_output=True)
        return time.monotonic() - started, done.returncode


if __name__ == "__main__":
    print(hardware(nl.environment()))
    for name in sys.argv[1:]:
        with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
            print(PLAIN.format(folder=str(HERE), name=name), file=script, flush=True)
            runner = ["-m", "normlab", "emulate"] if nl.environment()["device"] == "cpu" else []
            plain, plain_code = seconds_and_exit_code(*runner, script.name)
        audit, audit_code = seconds_and_exit_code("-m", "normlab", "audit", f"{HERE / 'llamas.py'}:{name}")
        times = f"plain {plain:.0f} s (exit {plain_code}), audit {audit:.0f} s (exit {audit_code})"
        print(f"{name}: {times}, ratio {audit / plain:.1f}", flush=True)
