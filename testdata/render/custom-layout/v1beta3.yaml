apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
controlPlaneEndpoint: api.corp.example
networking:
  dnsDomain: blue.internal
  podSubnet: 172.20.0.0/16
  serviceSubnet: 172.21.8.0/22
clusterName: blue
certificatesDir: /srv/kubernetes/pki
etcd:
  local:
    dataDir: /srv/etcd
