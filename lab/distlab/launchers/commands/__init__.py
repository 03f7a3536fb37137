"""Launch commands as people type them, such as `mpirun -np 4 ...`: the shape that each asks for, and its parts."""
