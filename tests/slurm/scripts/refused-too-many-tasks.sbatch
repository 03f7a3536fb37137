#!/bin/bash
#SBATCH -N2 -n5 --ntasks-per-node=2
echo "## ran"
