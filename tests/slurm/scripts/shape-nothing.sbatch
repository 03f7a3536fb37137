#!/bin/bash
. ./tasks.sh
allocation
tasks srun
