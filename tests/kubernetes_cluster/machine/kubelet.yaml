apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
# Only the API server has this certificate's key.
authentication: {x509: {clientCAFile: /state/cluster.crt}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
clusterDNS: [CONTROL_ADDRESS]
clusterDomain: cluster.local
resolvConf: ""

# It takes the host as it is.
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: 20000
makeIPTablesUtilChains: false

# A full disk on the host evicts nothing, and removes no image: none could be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%"}
