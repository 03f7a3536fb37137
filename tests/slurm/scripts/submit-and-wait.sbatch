#!/bin/bash
#SBATCH -N1
export FROM_PARENT=yes
sbatch --wait --wrap 'echo "## child $SLURM_JOB_ID $SLURM_JOB_NAME $FROM_PARENT"' | sed 's/^/## /'
printf '#!/bin/sh\n#SBATCH -n2 -J inner\nsrun sh -c "echo \\## $1 \\$SLURM_NTASKS"\n' > inner.sh
echo "## $(sbatch --parsable -W inner.sh argument)"
sbatch no-such-file; echo "## $?"
