"""From a Polars plan to its answer: the hook, translation, planning and execution."""
