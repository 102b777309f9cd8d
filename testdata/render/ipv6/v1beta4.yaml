apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controlPlaneEndpoint: '[fd00:77::1]:6443'
networking:
  podSubnet: fd00:244::/56
  serviceSubnet: fd00:96::/112
