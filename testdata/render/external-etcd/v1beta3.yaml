apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
controlPlaneEndpoint: 10.77.0.1:6443
networking:
  podSubnet: 10.244.0.0/16
etcd:
  external:
    endpoints:
    - https://10.77.0.21:2379
    - https://10.77.0.22:2379
    caFile: /etc/etcd/pki/ca.crt
    certFile: /etc/etcd/pki/client/apiserver.crt
    keyFile: /srv/keys/apiserver.key
