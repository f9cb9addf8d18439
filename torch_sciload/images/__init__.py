"""Image files to batches. Every image takes one way, as a row of a table (see `columns`).

`opening` makes a row for each file. A format's ``scan`` fills it from the header, and its ``kind``
says what the samples are. `decoder` finds room in the batch; `steps` reads, arranges and converts.
"""
