apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
