apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
controlPlaneEndpoint: 10.77.0.1:6443
networking:
  podSubnet: 10.244.0.0/16
apiServer:
  extraVolumes:
  - name: audit-log
    hostPath: /var/log/kubernetes
    mountPath: /var/log/audit
    pathType: DirectoryOrCreate
  - name: audit-policy
    hostPath: /etc/kubernetes/audit.yaml
    mountPath: /etc/kubernetes/audit.yaml
    readOnly: true
    pathType: File
  - name: ca-certs
    hostPath: /opt/trust
    mountPath: /etc/ssl/certs
    readOnly: true
controllerManager:
  extraVolumes:
  - name: flexvolume-dir
    hostPath: /opt/flex
    mountPath: /opt/flex
    pathType: DirectoryOrCreate
  - name: zoneinfo
    hostPath: /etc/localtime
    mountPath: /etc/localtime
    readOnly: true
scheduler:
  extraVolumes:
  - name: config
    hostPath: /etc/kubernetes/scheduler.yaml
    mountPath: /etc/kubernetes/scheduler.yaml
    readOnly: true
    pathType: FileOrCreate
