"""How an agent's consecutive steps are linked into a run, and how runs are followed."""
