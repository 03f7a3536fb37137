#!/bin/bash
#SBATCH -N1
echo "## ran"
