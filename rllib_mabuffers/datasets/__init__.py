"""Reads and writes offline data as flat rows, one for each agent's step.

An import has these stages, each in a module:

`sources`
    An adapter for each format gives batches of the source's own columns.
`tables`, `values`, `naming`, `lookalikes`
    A batch becomes plain arrays under our names, or is refused because a name is in doubt.
`keys`, `order`
    From the ids and end flags of all rows follows which episode each row has, and where.
`reader`, `regrouping`, `agent_axis`, `cutting`
    The rows are brought into that order, block by block, and cut into runs.
`importing`, `transaction`
    The runs are stored, all of them or none.
"""
