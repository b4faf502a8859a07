"""Arrays in, arrays out: storing, evicting, drawing, weighting and saving.

The package speaks of four things:

row
    One agent's one step, across all columns. Its *position* is its number in order of arrival.
item
    The run of rows that is drawn as one and has one priority.
id
    An item's number in order of arrival, from 0, never reused.
table
    Rows, the items that they form, and the items' priorities.

Every change is made in two steps. ``stage`` checks and allocates, and changes nothing;
``commit`` cannot fail. That is how one call is all or nothing across several tables.

This package is private, and never imports Ray or torch.
"""
