"""What a site would set on its nodes for MPI to run there."""

from __future__ import annotations

_SETTINGS = {
    # The kernel chooses, so that Open MPI's own ports are never taken for the job's fixed ones.
    "OMPI_MCA_btl_tcp_port_min_v4": "0",
    "OMPI_MCA_btl_tcp_port_min_v6": "0",
    # All nodes share this machine's cores. Each setting is spelled for Open MPI 4, and then for 5.
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
_AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# With nothing traced, a daemon that leaves its parent takes its ranks out of the lab's sight.
_ATTACHED = {"OMPI_MCA_orte_leave_session_attached": "1", "PRTE_MCA_prte_leave_session_attached": "1"}


def mpi_settings(is_watched: bool) -> dict[str, str]:
    return _SETTINGS | _AS_ROOT | ({} if is_watched else _ATTACHED)
