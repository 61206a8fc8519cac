"""Run with the release on the path: calls the functions of the release's own `tests/support.py` on request."""

import runpy
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle


def become_cil(arguments, environment, directory):
    from launchers.cli import main
    from tests import support

    support._enter(environment, directory)
    sys.argv = ["cil", *arguments]
    main()


def main_with_spares(arguments, *others):
    """The release's `cil`, with today's spares for its trials."""
    from tests import support

    runpy.run_path(Path(__file__).parents[1] / "spares.py")["keep_spares"](arguments, become_cil)
    support._main(arguments, *others)


if __name__ == "__main__":
    from tests import support

    support._main = main_with_spares
    connection = Connection(int(sys.argv[1]))
    while request := connection.recv_bytes():
        try:
            name, arguments = cloudpickle.loads(request)
            connection.send_bytes(cloudpickle.dumps((True, getattr(support, name)(*arguments))))
        except Exception:
            connection.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))
