"""Convert a table to training and held-out datasets.

`loans` reads the table, and `labels`, `target` and `vintages` determine each loan's outcome.
`prepare` then applies `split`, `screening` (with `kept_out` and `codes`) and `duplicates`, and
returns a `dataset` for each partition. `field_notes` reports inferences to confirm.
"""
