"""`pdscore demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from pdscore.cli.output import print_message, show_progress
from pdscore.cli.serve import serve_demo

app = typer.Typer()


@app.command()
def demo(
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="P", help="The port.")] = 8000,
    store: Annotated[
        str | None,
        typer.Option(metavar="DIR|URL", help="A new store to keep.  [default: a temporary one]"),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="Only write the synthetic loans to this new file."),
    ] = None,
    durations: Annotated[
        bool,
        typer.Option(
            "--durations", help="With --data, write open loans too, and the months observed."
        ),
    ] = False,
) -> None:
    """Generate synthetic loans, train on them, serve the model, and print a request to try."""
    from pdscore.cli.summary import format_summary
    from pdscore.model_store import Store
    from pdscore.model_store.outputs import OutputKind, open_output_path
    from pdscore.scoring.errors import StoreError
    from pdscore.training import pipeline
    from pdscore.training.data import synthetic

    loans = synthetic.synthetic_book(durations=durations or not data).frame
    if data:
        with open_output_path(
            data, OutputKind("a new CSV file", (".csv",), is_private=False)
        ) as temporary_path:
            loans.write_csv(temporary_path)
        print_message(f"Wrote {len(loans):,} synthetic loans to {data}.")
        return
    if store and Store(store).versions():
        raise StoreError(f"--store {store} already contains models. The demo needs an empty store.")
    print_message(f"Training on {len(loans):,} synthetic loans. No row is a real person's.\n")
    with tempfile.TemporaryDirectory(prefix="pdscore-demo-") as temporary_directory:
        model_store = Store(store or Path(temporary_directory, "models"))
        with show_progress() as report_step:
            model = pipeline.train(
                loans,
                synthetic.STATUS,
                bad="default",
                prepaid="prepaid",
                duration=synthetic.DURATION,
                term=synthetic.TERM,
                exclude=synthetic.INTEREST_RATE,  # The price follows from the PD.
                progress=report_step,
                id=synthetic.ID,
                date=synthetic.DATE,
                default_definition="Synthetic: drawn from known hazards",
                horizon_months=synthetic.HORIZON_MONTHS,
            )
        print_message(
            format_summary(model.artifact, model_store.save(model.artifact), model_store.champion())
            + "\n"
        )
        serve_demo(model_store.location, port, temporary_directory)
