"""How rows form items, which are stored and evicted as one."""
