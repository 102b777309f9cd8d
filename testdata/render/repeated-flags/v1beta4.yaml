apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controlPlaneEndpoint: 10.77.0.1:6443
networking:
  podSubnet: 10.244.0.0/16
apiServer:
  extraArgs:
  - name: service-account-issuer
    value: https://new.corp.example
  - name: service-account-issuer
    value: https://kubernetes.default.svc.cluster.local
  - name: tls-sni-cert-key
    value: /etc/kubernetes/pki/b.crt,/etc/kubernetes/pki/b.key
  - name: tls-sni-cert-key
    value: /etc/kubernetes/pki/a.crt,/etc/kubernetes/pki/a.key
  - name: audit-log-path
    value: '-'
controllerManager:
  extraArgs:
  - name: bind-address
    value: 10.77.0.12
  - name: bind-address
    value: 10.77.0.11
scheduler:
  extraArgs:
  - name: v
    value: '4'
  - name: v
    value: '2'
  - name: vmodule
    value: schedule_one=5
