"""The condition `nfs`: a node's own cached view of a shared folder, as an NFS client has it."""
