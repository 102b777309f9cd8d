apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controlPlaneEndpoint: 10.77.0.1:6443
networking:
  podSubnet: 10.244.0.0/16
apiServer:
  extraEnvs:
  - name: GOMEMLIMIT
    value: 2GiB
  - name: GOGC
    value: '50'
  - name: HTTPS_PROXY
    value: http://override.corp.example:3128
controllerManager:
  extraEnvs:
  - name: POD_NAME
    valueFrom:
      fieldRef:
        fieldPath: metadata.name
scheduler:
  extraEnvs:
  - name: TZ
    value: UTC
  - name: EMPTY
    value: ''
  - name: TZ
    value: Europe/Oslo
etcd:
  local:
    extraEnvs:
    - name: ETCD_LOG_LEVEL
      value: warn
    - name: ETCD_AUTO_COMPACTION_RETENTION
      value: '8'
