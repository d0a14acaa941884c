"""Pure logic: fields, the model, reasons, the priced decision and statistics."""
