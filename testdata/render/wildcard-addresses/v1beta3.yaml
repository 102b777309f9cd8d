apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
controlPlaneEndpoint: 10.77.0.1:6443
networking:
  podSubnet: 10.244.0.0/16
apiServer:
  extraArgs:
    advertise-address: 10.77.0.99
    bind-address: 0.0.0.0
    secure-port: '7443'
scheduler:
  extraArgs:
    bind-address: '::'
etcd:
  local:
    extraArgs:
      listen-metrics-urls: http://0.0.0.0:2381
      data-dir: /mnt/etcd
