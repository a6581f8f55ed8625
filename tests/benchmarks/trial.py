"""Installs a contender, runs it once in a process of its own, measures it, and kills it."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
PEERS = Path(os.environ.get("TFDIST_PEERS", HERE.parents[1] / ".peers"))
REQUIREMENTS = {
    "sb3": ["stable-baselines3", "gymnasium[box2d,atari,mujoco]", "opencv-python-headless", "envpool"],
    "sbx": ["sbx-rl", "gymnasium[box2d,mujoco]", "envpool"],
    "rllib": ["ray[rllib]"],
    "sf": ["sample-factory", "gymnasium==0.29.*"],
    "puffer": ["numpy<2", "gymnasium==0.29.*", "pyro-ppl", "envpool", "setuptools", "wheel", "Cython"],
}
# Ray listens on every interface, so it gets a network namespace that has only loopback.
OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
MOST_SECONDS = 900


def python_for(contender):
    if contender not in REQUIREMENTS:
        return sys.executable
    home, wanted = PEERS / contender, ["torch==2.13.0", *REQUIREMENTS[contender]]
    stamp = home / "installed"
    if not stamp.exists() or stamp.read_text().split() != wanted:
        print(f"Installing {contender} into {home}.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", *wanted], check=True)
        if contender == "puffer":
            _build_pufferlib(home)
        stamp.write_text("\n".join(wanted))
    return home / "bin/python"


def _build_pufferlib(home):
    """For the CPU. Its setup.py reads a name that it never sets, and takes an nvcc on the PATH to mean a GPU."""
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "missing_name.pth").write_text("import builtins; builtins.c_extension_paths = []\n")
    folders = [folder for folder in os.get_exec_path() if not Path(folder, "nvcc").exists()]
    environment = {**os.environ, "NO_OCEAN": "1", "PATH": os.pathsep.join(folders)}
    command = [home / "bin/pip", "install", "--quiet", "--no-build-isolation", "pufferlib==3.0.0"]
    subprocess.run(command, env=environment, check=True)


def run(contender, job):
    """Returns `rate` (steps a second), `start` and `total` (seconds from the command) and `memory` (PSS, in GB).

    It ends at `job["solved"]`, a mean return; or at `job["steps"]`; or once it has been timed for `job["seconds"]`.
    The `total` of a run that is not solved in time is infinite.
    The rate leaves out the first `job["warm_up"]` updates, and so start-up, compiling and any backlog.
    """
    command = [python_for(contender), HERE / "contenders" / f"with_{contender}.py", json.dumps(job)]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        environment = {**os.environ, "TMPDIR": folder, "HOME": folder, "RAY_USAGE_STATS_ENABLED": "0"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        launched, marks = time.time(), []
        process = psutil.Popen(
            OFFLINE * (contender == "rllib") + command,
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
        deadline = threading.Timer(MOST_SECONDS, _kill, [process])
        deadline.start()
        try:
            for line in process.stdout:
                if line.startswith("UPDATE "):
                    marks.append(json.loads(line.removeprefix("UPDATE ")))
                    if _is_enough(job, marks):
                        return _figures(job, marks, launched, process)
        finally:
            deadline.cancel()
            _kill(process)
            process.stdout.close()
        if "solved" in job and len(marks) > job["warm_up"] and time.time() - launched >= MOST_SECONDS:
            return _figures(job, marks, launched, process) | {"total": float("inf")}
        errors.seek(0)
        sys.exit(f"{contender} failed, or took over {MOST_SECONDS} s, on {job}:\n{errors.read()[-4000:]}")


def _is_enough(job, marks):
    now, steps, mean_return = marks[-1]
    timed = marks[job["warm_up"] - 1 :]
    if len(timed) < 3:
        return False
    if "solved" in job:
        return mean_return is not None and mean_return >= job["solved"]
    return steps >= job["steps"] if "steps" in job else now - timed[0][0] >= job["seconds"]


def _figures(job, marks, launched, process):
    (start, first, _), (end, last, _) = marks[job["warm_up"] - 1], marks[-1]
    memory = 0
    for member in _family(process):
        with contextlib.suppress(psutil.Error):
            memory += member.memory_full_info().pss
    return {
        "rate": (last - first) / (end - start),
        "start": marks[0][0] - launched,
        "total": end - launched,
        "steps": last,
        "memory": memory / 1e9,
    }


def _family(process):
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _kill(process):
    family = _family(process)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(family, timeout=3)
