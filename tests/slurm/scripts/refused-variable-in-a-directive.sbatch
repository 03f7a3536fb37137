#!/bin/bash
#SBATCH --time=${T}
echo "## ran"
