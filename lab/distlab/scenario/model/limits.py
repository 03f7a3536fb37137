"""How large a scenario may be. Each limit is far above real use, and is checked before the costly work."""

FILE_BYTES = 256 * 1024
STORED_FILE_BYTES = 16 * 1024 * 1024
"""A run folder's copy has its aliases and defaults written out, so it may outgrow the original."""
NESTING = 32
ALIASED_VALUES = 20_000
ALIASED_CHARACTERS = 1024 * 1024
MATRIX_CELLS = 256
NODES = 1024
RANKS = 16_384
"""In one job."""
JOBS = 256
