"""How items are drawn, uniformly or by priority, and how TD errors become priorities."""
