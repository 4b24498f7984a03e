"""`raycap download`, and the two services that cluster.yaml starts."""

import sys
from argparse import Namespace

from raycap.cli.options import Commands, add_command, positive
from raycap.errors import InputError
from raycap.home import home, lasting_path, lock


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "download", download)
    parser.add_argument("name", choices=("coco", "open-images", "groceries"))
    parser.add_argument("--out", metavar="FOLDER", help="A path or URI. By default RAYCAP_HOME/data/NAME.")
    parser.add_argument("--year", type=int, choices=(2014, 2017), default=2017, help="Of COCO.")
    parser.add_argument("--classes", help="Such as Apple,Pear. Each brings those below it.")
    parser.add_argument("--per-class", type=positive, help="The most photos of each class and split.")
    parser.add_argument("--source", metavar="URL", help="A mirror that has the official paths.")
    parser = add_command(commands, "mlflow-server", mlflow_server)
    parser.add_argument("--port", type=positive, default=5000)
    parser.add_argument("--seconds", type=positive, default=60, help="Between copies of the database.")
    parser = add_command(commands, "watch-spot", watch_spot)
    parser.add_argument("--address", required=True, help="Of the Ray head, as host:port.")
    parser.add_argument("--metadata", required=True, metavar="URL", help="Of EC2's metadata service.")
    parser.add_argument("--node", metavar="IP", help="The Ray node to drain. By default this machine's.")


def download(arguments: Namespace) -> None:
    """Fetch COCO, Open Images or the Grocery Store Dataset. It resumes, and verifies each file."""
    from rich.console import Console

    from raycap.downloads import Downloader
    from raycap.runs.terminal import Terminal

    classes = [name.strip() for name in (arguments.classes or "").split(",") if name.strip()]
    if arguments.name != "groceries" and bool(classes) != (arguments.name == "open-images"):
        raise InputError("open-images needs --classes, such as Apple,Bird; coco takes none.")
    out = lasting_path(arguments.out) if arguments.out else home() / "data" / arguments.name
    terminal = Terminal(Console(file=sys.stdout))
    downloader = Downloader(out, arguments.source and arguments.source.rstrip("/"), terminal.show)
    try:
        with lock(out):
            if arguments.name == "groceries":
                summary = downloader.groceries(classes, arguments.per_class)
            elif classes:
                summary = downloader.open_images(classes, arguments.per_class)
            else:
                summary = downloader.coco(arguments.year)
    finally:
        terminal.end_bar()
    terminal.say(summary)


def mlflow_server(arguments: Namespace) -> None:
    """Run an MLflow server on loopback whose data is kept in RAYCAP_HOME."""
    from raycap.runs.server import serve

    serve(arguments.port, arguments.seconds)


def watch_spot(arguments: Namespace) -> None:
    """Tell Ray when EC2 is about to take this node back."""
    from raycap.cluster.spot import watch

    watch(arguments.metadata, arguments.address, arguments.node)
