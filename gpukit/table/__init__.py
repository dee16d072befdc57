"""Tables on a device: how columns are measured, encoded, stored and decoded."""
