#!/bin/bash
#SBATCH –-nodes=2
echo "## ran"
