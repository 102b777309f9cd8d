apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controlPlaneEndpoint: 10.77.0.1:6443
networking:
  podSubnet: 10.244.0.0/16
apiServer:
  extraArgs:
  - name: audit-log-maxage
    value: '30'
  - name: enable-admission-plugins
    value: NodeRestriction,AlwaysPullImages
  - name: authorization-mode
    value: Node,RBAC,Webhook
  - name: service-node-port-range
    value: 30000-50000
  - name: profiling
    value: 'false'
  - name: oidc-username-prefix
    value: ''
  - name: v
    value: '2'
controllerManager:
  extraArgs:
  - name: bind-address
    value: 0.0.0.0
  - name: controllers
    value: '*,-ttl'
  - name: node-cidr-mask-size
    value: '25'
  - name: secure-port
    value: '11257'
scheduler:
  extraArgs:
  - name: bind-address
    value: 10.77.0.11
  - name: leader-elect
    value: 'false'
etcd:
  local:
    extraArgs:
    - name: listen-metrics-urls
      value: https://10.77.0.11:2382,http://127.0.0.1:2381
    - name: advertise-client-urls
      value: https://etcd.corp.example:2379
    - name: quota-backend-bytes
      value: '8589934592'
    - name: snapshot-count
      value: '5000'
