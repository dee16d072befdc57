"""Tables whose rows lie in several parts: on the devices of this machine, or on the workers of a Dask cluster.

A query is split into partial queries, which each part runs as any table would, and a merge of their results.
"""
