"""An MLflow server whose data outlives its machine: artifacts in RAYCAP_HOME, and copies of the database."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

from raycap.errors import RaycapError
from raycap.files import writing
from raycap.home import home, local_home
from raycap.locations import Location


def serve(port: int, seconds: float) -> None:
    """Until it is stopped. On loopback: only this machine's drivers log, and SSH brings the UI."""
    database, lasting = local_home() / "mlflow-server" / "mlflow.db", home() / "mlflow"
    copy = lasting / "mlflow.db"
    database.parent.mkdir(parents=True, exist_ok=True)
    if not database.exists() and copy.exists():
        with writing(database) as scratch:
            scratch.write_bytes(copy.read_bytes())
    options = {
        "--backend-store-uri": f"sqlite:///{database}",
        "--artifacts-destination": lasting / "artifacts",
        "--host": "127.0.0.1",
        "--port": port,
        "--workers": 1,
    }
    command = [sys.executable, "-m", "mlflow", "server", *(f"{key}={own}" for key, own in options.items())]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    server, copied = subprocess.Popen(command, env=quiet | dict(os.environ), start_new_session=True), None
    try:
        while server.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                server.wait(seconds)
            copied = _copy_if_changed(database, copy, copied)
        raise RaycapError(f"The MLflow server ended with status {server.returncode}; see its output above.")
    finally:
        _copy_if_changed(database, copy, copied)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)  # its own group, which holds its workers
        server.wait()


def _copy_if_changed(database: Path, copy: Location, copied: object) -> object:
    version = [file.stat().st_mtime_ns for file in database.parent.glob(f"{database.name}*")]
    if not version or version == copied:
        return copied
    try:
        with (
            writing(copy) as scratch,
            closing(sqlite3.connect(database)) as source,
            closing(sqlite3.connect(scratch)) as target,
        ):
            source.backup(target)  # consistent, even while the server writes
    except (OSError, RaycapError, sqlite3.Error) as error:
        print(f"raycap: no copy of the database this time: {error}", file=sys.stderr, flush=True)
        return copied
    return version
