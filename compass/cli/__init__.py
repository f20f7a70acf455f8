"""The `compass` command. Each command imports its dependencies lazily, to keep help fast."""

import gc
import sys
from importlib.metadata import distribution

import typer

from compass.cli.ask import ask
from compass.cli.eval import eval
from compass.cli.learning import app as learning_app
from compass.cli.merge import merge
from compass.cli.models import models
from compass.cli.options import translate_parameters
from compass.cli.run import run
from compass.cli.terminal import sanitize_text, stderr
from compass.cli.train import train
from compass.cli.tune import tune
from compass.errors import CompassError, UsageError

_HELP = "Compass answers typed questions about a state, with a probability for every answer."
app = typer.Typer(help=_HELP, no_args_is_help=True, add_completion=False, rich_markup_mode=None)
app.pretty_exceptions_enable = False

# The server registers its command as an entry point, so that this package does not depend on it.
_plugins = distribution("compass").entry_points.select(group="compass.commands")
for command in (*(p.load() for p in _plugins), ask, models, run, eval, tune, merge, train):
    app.command()(command)
app.add_typer(learning_app)


def main() -> None:
    # Importing torch and transformers allocates many long-lived objects, which slows collection.
    gc.set_threshold(50_000)
    try:
        app(prog_name="compass")
    except (CompassError, OSError) as error:
        stderr.print(sanitize_text(f"Error: {translate_parameters(str(error))}"))
        sys.exit(2 if isinstance(error, UsageError) else 1)
