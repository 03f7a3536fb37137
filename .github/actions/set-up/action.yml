name: Set up the runner
description: Installs Python, and lets unprivileged users make user namespaces
inputs:
  python:
    description: The version of Python
    default: "3.11"
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python }}
    # Ubuntu 24.04 restricts them through AppArmor, and the namespaces runtime needs them.
    - name: Allow user namespaces
      shell: bash
      run: |
        if [ -e /proc/sys/kernel/apparmor_restrict_unprivileged_userns ]; then
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
        fi
