"""moto's S3 server with the bucket `raycap`, in which a test can hold up the upload of a chosen file.

    python tests/jobs/s3_server.py ADDRESS PORT

While the folder TRAPS has a file of that name, the server answers that it is busy. The writer tries again
and again, so its job stands still at a known step, however fast the machine is.
"""

import os
import sys
from pathlib import Path

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response, run_simple
from werkzeug.test import Client

BUSY = "<Error><Code>SlowDown</Code><Message>Held up by the test.</Message></Error>"
moto = DomainDispatcherApplication(create_backend_app)


@Request.application
def serve(request):
    trap = Path(os.environ["TRAPS"], request.path.rpartition("/")[2])
    if request.method in ("PUT", "POST") and trap.is_file():
        request.get_data()
        trap.with_name(f"{trap.name}.reached").touch()
        return Response(BUSY, status=503, mimetype="application/xml")
    return moto


if __name__ == "__main__":
    assert Client(moto).put("/raycap", base_url="http://127.0.0.1").status_code == 200
    run_simple(sys.argv[1], int(sys.argv[2]), serve, threaded=True)
