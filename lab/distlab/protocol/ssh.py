"""What the two ends of an `ssh` call and the lab have agreed on."""

PROGRAMS = "/.distlab/ssh"
"""The folder of the lab's `ssh`, which comes first on a job's PATH."""
HOST_FILES, FOR_MPICH = "/.distlab/run/hosts", ".mpich"
"""The folder of each job's host file, and what is added to that file's name for one in MPICH's format."""
FIRST_RANK = "DISTLAB_SSH_RANK"
"""In a session: the lowest rank that is planned on its node. The outermost Python program takes it.
It is empty for the command of `head`, whose Python programs are ranks only if they are given RANK."""
LEFT_BEHIND = "DISTLAB_SSH_LEFT_BEHIND"
"""In a session: the names of the variables that `ssh` had and the session has not."""
REFUSAL = "the lab's ssh does not support"
FAILURE_STATUS = 255

# The labels of the frames in a call's tunnels.
OPENED, USE_REAL_SSH, NO_ANSWER, EXITED = "opened", "use-real-ssh", "no-answer", "exited"
INPUT, OUTPUT, ERRORS = "0", "1", "2"
"""An empty frame of input is its end."""
CLIENT, SESSION = "distlab.probe.ssh.client", "distlab.probe.ssh.session"
"""The modules that run as `ssh`, and at its far end."""
