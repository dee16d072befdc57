"""Tables as Polars and their users see them: made, grown, read and freed."""
