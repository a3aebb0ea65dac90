"""Adds a line to `$IMPORT_LOG` whenever a process imports a heavy library, or forks after it should no longer."""

import os
import sys


def note(event, arguments):
    if event == "import" and arguments[0] in ("torch.nn", "prefect.context", "mlflow.entities"):
        line = arguments[0].partition(".")[0]
    elif event == "os.fork" and ("own" in sys.modules or sys.modules["threading"].active_count() > 1):
        line = "unsafe fork"
    else:
        return
    with open(os.environ["IMPORT_LOG"], "a") as file:
        print(line, file=file)


sys.addaudithook(note)
