"""The `cavcore` command."""

import argparse
import gc
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import cavcore
from cavcore.utils.errors import InputError, format_values

_FULL_OUTPUT = "--full-output"
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_CONFIG_OPTIONS = ("--configfile", "--configfiles")
_CORE_OPTIONS = ("-c", "-j", "--cores", "--jobs", "--profile", "--executor")
_RUN_HELP = """\
usage: cavcore run [CONFIG] [TARGET ...] [OPTION ...]

Run the study in CONFIG, such as study.yaml, and write results/<name>/.
Without CONFIG, run the default study. Without TARGET, build everything.

targets:
  findings         the findings and effects, with no CAV fitted
  scores, relative, variability, strongest, example_effects
                   the tables of that analysis
  cavs             the exported CAVs, shifts and erasers
  figures, report  the figures, or both pages
  a path           one file, such as results/adult/figures/scores.svg

options:
  -n, --dry-run    show what would run, and write nothing
  -c, --cores N    use N cores (default: all)
  -F, --forceall   compute everything again
  --config K=V     override a top-level key of the config
  --profile NAME   run on a cluster: slurm, generic, or a directory
  --sdm conda      run each rule in its pinned conda environment
  --full-output    show all of Snakemake's messages

Any other option goes to Snakemake; see `snakemake --help`."""


def get_workflow_directory() -> Path:
    """Return the directory of the Snakefile. In a checkout, that is not the installed copy."""
    package = Path(__file__).resolve().parent
    return package.parent if (package.parent / "Snakefile").exists() else package / "workflow"


def _is_config_name(argument: str) -> bool:
    """Some targets are JSON files too, but those are under results/."""
    path = Path(argument)
    is_result = path.suffix == ".json" and "results" in path.parts[:-2]
    is_setting = argument.startswith("-") or ("=" in argument and not path.is_file())
    return path.suffix.lower() in _CONFIG_SUFFIXES and not (is_result or is_setting)


def _is_option_value(previous: str, argument: str) -> bool:
    if not previous.startswith("-"):
        return False
    from snakemake.cli import get_argument_parser  # takes a second, which `init` need not wait

    return argument not in get_argument_parser().parse_known_args([previous, argument])[0].targets


def move_configs_last(arguments: list[str]) -> list[str]:
    """Put all config files behind one final --configfile, which would also consume a target."""
    targets, others, configs, is_after_config = list[str](), list[str](), list[str](), False
    for previous, argument in pairwise(["", *arguments]):
        if argument in _CONFIG_OPTIONS:
            continue
        if previous in _CONFIG_OPTIONS or (
            _is_config_name(argument) and not _is_option_value(previous, argument)
        ):
            configs.append(argument)
            is_after_config = True
        elif argument.partition("=")[0] in _CONFIG_OPTIONS:
            configs.append(argument.partition("=")[2])
            is_after_config = True
        else:
            is_after_config &= not argument.startswith("-")
            (targets if is_after_config else others).append(argument)
    if arguments[-1:] and arguments[-1] in _CONFIG_OPTIONS:
        raise InputError(f"{arguments[-1]} needs the path of a config.")
    if len(configs) > 1 and not any(word.startswith(_CONFIG_OPTIONS) for word in arguments):
        raise InputError(
            f"Give one config, not {format_values(configs)}. --configfile merges several."
        )
    for config in configs:
        if not Path(config).exists():
            raise InputError(f"The config {config} does not exist.")
    return [*targets, *others, *(["--configfile", *configs] if configs else [])]


def run_workflow(arguments: list[str]) -> None:
    """Run Snakemake on cavcore's workflow, with the arguments of `cavcore run`."""
    if {"-h", "--help"} & {*arguments}:
        print(_RUN_HELP)
        return
    from snakemake.cli import main as run_snakemake

    from cavcore.workflow import logger

    directory = get_workflow_directory()
    profiles = {path.name: str(path) for path in (directory / "config" / "profiles").iterdir()}
    arguments = [
        profiles.get(argument, argument)
        if previous == "--profile" and not Path(argument).exists()
        else argument
        for previous, argument in pairwise(["", *arguments])
    ]
    options = ["--snakefile", str(directory / "Snakefile")]
    if not any(argument.startswith(_CORE_OPTIONS) for argument in arguments):
        options = ["--cores", "all", *options]
    if not {_FULL_OUTPUT, "--verbose", "--logger"} & {*arguments}:
        logger.register_plugin()
        options = ["--logger", logger.PLUGIN_NAME, *options]
    try:
        arguments = move_configs_last([word for word in arguments if word != _FULL_OUTPUT])
    except InputError as error:
        sys.exit(f"cavcore stopped: {error}")
    run_snakemake([*options, *arguments])


def write_config(file: str, study: str) -> None:
    """Copy the ready-made config `study` to `file`, which must not exist."""
    if Path(file).exists():
        raise InputError(f"{file} exists already. Name another file.")
    try:
        shutil.copyfile(get_workflow_directory() / "config" / f"{study}.yaml", file)
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}.") from error
    print(f"Wrote {file}. Edit it, then: cavcore run {file}")


def main() -> None:
    """Run the command in `sys.argv`."""
    gc.set_threshold(100_000)  # the collector would otherwise slow the import of large libraries
    if sys.argv[1:2] == ["run"]:
        return run_workflow(sys.argv[2:])
    parser = argparse.ArgumentParser(prog="cavcore", description=cavcore.__doc__)
    parser.add_argument("--version", action="version", version=cavcore.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="run a study here, as in: cavcore run study.yaml")
    init_parser = commands.add_parser("init", help="write a commented starter config")
    init_parser.add_argument("file", nargs="?", default="study.yaml")
    studies = sorted(path.stem for path in (get_workflow_directory() / "config").glob("*.yaml"))
    init_parser.add_argument(
        "--study", choices=studies, default="starter", help="a ready-made study"
    )
    commands.add_parser("layers", help="list a model's layers and their sizes").add_argument(
        "config"
    )
    arguments = parser.parse_args()
    try:
        if arguments.command == "init":
            write_config(arguments.file, arguments.study)
        else:
            from cavcore.api.layers import format_layer_table  # loads the model's framework

            print(format_layer_table(arguments.config))
    except InputError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
