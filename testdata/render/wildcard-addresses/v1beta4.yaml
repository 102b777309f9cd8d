apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controlPlaneEndpoint: 10.77.0.1:6443
networking:
  podSubnet: 10.244.0.0/16
apiServer:
  extraArgs:
  - name: advertise-address
    value: 10.77.0.99
  - name: bind-address
    value: 0.0.0.0
  - name: secure-port
    value: '7443'
scheduler:
  extraArgs:
  - name: bind-address
    value: '::'
etcd:
  local:
    extraArgs:
    - name: listen-metrics-urls
      value: http://0.0.0.0:2381
    - name: data-dir
      value: /mnt/etcd
