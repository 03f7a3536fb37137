#SBATCH -N1
echo "## ran"
