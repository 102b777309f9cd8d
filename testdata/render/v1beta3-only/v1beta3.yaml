apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
controlPlaneEndpoint: 10.77.0.1:6443
networking:
  podSubnet: 10.244.0.0/16
apiServer:
  timeoutForControlPlane: 8m0s
  certSANs:
  - API.corp.example
  extraArgs:
    audit-log-maxage: '30'
controllerManager:
  extraArgs:
    terminated-pod-gc-threshold: '100'
etcd:
  local:
    extraArgs:
      heartbeat-interval: '250'
