apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
controlPlaneEndpoint: 10.77.0.1:6443
networking:
  podSubnet: 10.244.0.0/16
apiServer:
  extraArgs:
    audit-log-maxage: '30'
    enable-admission-plugins: NodeRestriction,AlwaysPullImages
    authorization-mode: Node,RBAC,Webhook
    service-node-port-range: 30000-50000
    profiling: 'false'
    oidc-username-prefix: ''
    v: '2'
controllerManager:
  extraArgs:
    bind-address: 0.0.0.0
    controllers: '*,-ttl'
    node-cidr-mask-size: '25'
    secure-port: '11257'
scheduler:
  extraArgs:
    bind-address: 10.77.0.11
    leader-elect: 'false'
etcd:
  local:
    extraArgs:
      listen-metrics-urls: https://10.77.0.11:2382,http://127.0.0.1:2381
      advertise-client-urls: https://etcd.corp.example:2379
      quota-backend-bytes: '8589934592'
      snapshot-count: '5000'
