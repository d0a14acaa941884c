"""CLI commands. Each defers its heavy imports until it runs, to keep `--help` fast."""
