"""`pdscore init`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from pdscore.cli.options import JsonOption
from pdscore.cli.output import print_json, print_message
from pdscore.cli.reading import (
    Data,
    Reading,
    add_reading_flags,
    add_setting_flags,
    declare_column_option,
)

app = typer.Typer()


@app.command()
@add_reading_flags
@add_setting_flags(
    *("bad", "good", "prepaid", "id", "date", "group", "weight", "fit_only", "exclude"),
    *("duration", "end_date", "as_of", "term", "horizon_months"),
)
def init(
    data: Data,
    target: Annotated[str, declare_column_option("The column of outcomes.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The config to create.")
    ] = Path("pdscore.toml"),
    as_json: JsonOption = False,
    *,
    settings: dict[str, Any],
    reading: Reading,
) -> None:
    """Write a commented config for training, from the data."""
    from pdscore.model_store.outputs import NEW_FILE, open_output_path
    from pdscore.training.settings import load_settings
    from pdscore.training.starter import build_starter_config

    loaded_settings = load_settings(None, target=target, reading=reading, **settings)
    with open_output_path(output, NEW_FILE, inputs=[data]) as temporary_path:
        starter = build_starter_config(data, loaded_settings)
        temporary_path.write_text(starter.text, "utf-8")
    if as_json:
        print_json({"output": str(output), "config": starter.text, "words": starter.words})
        return
    for note in starter.notes:
        print_message(note)
    if starter.words:
        print_message(
            "Some columns of numbers also hold words. Training needs each settled in the config:"
        )
        print_message(
            "\n".join(
                f"  {name}: {', '.join(tokens[:20])}" for name, tokens in starter.words.items()
            )
        )
    command = shlex.join(["pdscore", "train", str(data), "--config", str(output)])
    print_message(f"Wrote {output}. Read it through, then run:\n  {command}")
