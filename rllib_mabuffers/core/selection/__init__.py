"""How items are chosen: evenly or by priority, and how errors become priorities."""
