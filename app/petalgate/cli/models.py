"""The `petalgate models` commands. Each imports its work when it runs, so that `--help` is quick."""

from petalgate.cli.options import CommandTable
from petalgate.cli.terminal.model_settings import ListSettings, LoadSettings, OneModelSettings, PullSettings


def _list(settings: ListSettings) -> None:
    """Show each model's state and context length, and its blocks, memory and disk use by machine.

    \b
    Example: petalgate models list
    """
    from petalgate.cli.terminal.models import list_models

    list_models(settings)


def _pull(settings: PullSettings) -> None:
    """Download MODEL to the gateway's machine, without loading it.

    \b
    Example: petalgate models pull HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from petalgate.cli.terminal.models import pull_model

    pull_model(settings)


def _load(settings: LoadSettings) -> None:
    """Serve MODEL from the memory that is free on the cluster's machines. Ctrl-C undoes the load.

    \b
    Example: petalgate models load sentence-transformers/all-MiniLM-L6-v2 --alias embed
    """
    from petalgate.cli.terminal.models import load_model

    load_model(settings)


def _unload(settings: OneModelSettings) -> None:
    """Stop serving MODEL once its running requests have ended.

    \b
    Example: petalgate models unload embed
    """
    from petalgate.cli.terminal.models import unload_model

    unload_model(settings)


def _rm(settings: OneModelSettings) -> None:
    """Delete the files that Petalgate fetched for MODEL, on every machine. It must not be loaded.

    \b
    Example: petalgate models rm sentence-transformers/all-MiniLM-L6-v2
    """
    from petalgate.cli.terminal.models import remove_model

    remove_model(settings)


MODEL_COMMANDS: CommandTable = {
    "list": (ListSettings, _list),
    "pull": (PullSettings, _pull),
    "load": (LoadSettings, _load),
    "unload": (OneModelSettings, _unload),
    "rm": (OneModelSettings, _rm),
}
