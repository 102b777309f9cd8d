# Run this plan with `kubewinch upgrade cluster --plan FILE`. An edited plan is refused.
kind: KubewinchPlan
format: 1
cluster:
  uid: 8d20b885-a69f-4a60-a2e4-ad70a1cbfd27
  name: kubernetes-admin@kubernetes (https://10.77.0.1:6443)
options:
  target: v1.34.3
  via: []
  maxUnavailable: 10%
  skipPatchDrains: false
  evictUnmanagedPods: false
  drainTimeout: 5m
  pause: 0s
  deferBlockedDrains: false
  patches: patches
  reconfigure: false
  onConflict: stop
  ignorePreflightErrors: []
inputs:
  patch kubeletconfiguration.yaml: 08dff2dc3f60cc97
plan:
  from: v1.33.4
  hops:
  - v1.34.3
  maxUnavailable: 1
  batches:
  - stage: control-plane
    version: v1.34.3
    title: control planes
    nodes:
    - cp1.corp.example
    maxParallel: 1
    tasks:
    - upgrade-control-plane
    - mark-passed
  - stage: addons
    version: v1.34.3
    title: add-ons
    nodes:
    - cp1.corp.example
    maxParallel: 1
    tasks:
    - upgrade-addons
  - stage: rollout
    version: v1.34.3
    title: controllers and add-ons
    nodes: []
    maxParallel: 1
    tasks: []
  - stage: kubelet
    version: v1.34.3
    title: canary
    nodes:
    - w1.corp.example
    maxParallel: 1
    tasks:
    - cordon
    - drain
    - upgrade-kubelet
    - await-node
    - uncordon
    - await-workloads
    - mark-passed
  - stage: kubelet
    version: v1.34.3
    title: control planes
    nodes:
    - cp1.corp.example
    maxParallel: 1
    tasks:
    - cordon
    - drain
    - upgrade-kubelet
    - await-node
    - uncordon
    - await-workloads
    - mark-passed
  - stage: kubelet
    version: v1.34.3
    title: workers
    nodes:
    - w2.corp.example
    maxParallel: 1
    tasks:
    - cordon
    - drain
    - upgrade-kubelet
    - await-node
    - uncordon
    - await-workloads
    - mark-passed
changes:
- stage: control-plane
  version: v1.34.3
  nodes:
  - cp1.corp.example
  changes:
  - description: pull registry.k8s.io/etcd:3.6.5-0
  - description: pull registry.k8s.io/kube-apiserver:v1.34.3
  - description: pull registry.k8s.io/kube-controller-manager:v1.34.3
  - description: pull registry.k8s.io/kube-scheduler:v1.34.3
  - description: snapshot etcd into /var/lib/kubewinch/backups
  - description: renew certificate admin.conf
    subject: /etc/kubernetes/admin.conf
  - description: renew certificate super-admin.conf
    subject: /etc/kubernetes/super-admin.conf
  - description: renew certificate controller-manager.conf
    subject: /etc/kubernetes/controller-manager.conf
  - description: renew certificate scheduler.conf
    subject: /etc/kubernetes/scheduler.conf
  - description: renew certificate apiserver
    subject: /etc/kubernetes/pki/apiserver.crt
  - description: renew certificate apiserver-kubelet-client
    subject: /etc/kubernetes/pki/apiserver-kubelet-client.crt
  - description: renew certificate front-proxy-client
    subject: /etc/kubernetes/pki/front-proxy-client.crt
  - description: renew certificate apiserver-etcd-client
    subject: /etc/kubernetes/pki/apiserver-etcd-client.crt
  - description: renew certificate etcd-server
    subject: /etc/kubernetes/pki/etcd/server.crt
  - description: renew certificate etcd-peer
    subject: /etc/kubernetes/pki/etcd/peer.crt
  - description: renew certificate etcd-healthcheck-client
    subject: /etc/kubernetes/pki/etcd/healthcheck-client.crt
  - description: replace /etc/kubernetes/manifests/etcd.yaml
    subject: /etc/kubernetes/manifests/etcd.yaml
    diff: |-
      -    - --experimental-initial-corrupt-check=true
      -    - --experimental-watch-progress-notify-interval=5s
      +    - --feature-gates=InitialCorruptCheck=true
      -    image: registry.k8s.io/etcd:3.5.21-0
      +    - --watch-progress-notify-interval=5s
      +    image: registry.k8s.io/etcd:3.6.5-0
      -        port: 2381
      +        port: probe-port
      +    ports:
      +    - containerPort: 2381
      +      name: probe-port
      -        port: 2381
      +        port: probe-port
      -        port: 2381
      +        port: probe-port
  - description: replace /etc/kubernetes/manifests/kube-apiserver.yaml
    subject: /etc/kubernetes/manifests/kube-apiserver.yaml
    diff: |-
      -    image: registry.k8s.io/kube-apiserver:v1.33.4
      +    image: registry.k8s.io/kube-apiserver:v1.34.3
      -        port: 6443
      +        port: probe-port
      +    ports:
      +    - containerPort: 6443
      +      name: probe-port
      -        port: 6443
      +        port: probe-port
      -        port: 6443
      +        port: probe-port
  - description: replace /etc/kubernetes/manifests/kube-controller-manager.yaml
    subject: /etc/kubernetes/manifests/kube-controller-manager.yaml
    diff: |-
      -    image: registry.k8s.io/kube-controller-manager:v1.33.4
      +    image: registry.k8s.io/kube-controller-manager:v1.34.3
      -        port: 10257
      +        port: probe-port
      +    ports:
      +    - containerPort: 10257
      +      name: probe-port
      -        port: 10257
      +        port: probe-port
  - description: replace /etc/kubernetes/manifests/kube-scheduler.yaml
    subject: /etc/kubernetes/manifests/kube-scheduler.yaml
    diff: |-
      -    image: registry.k8s.io/kube-scheduler:v1.33.4
      +    image: registry.k8s.io/kube-scheduler:v1.34.3
      -        port: 10259
      +        port: probe-port
      +    ports:
      +    - containerPort: 10259
      +      name: probe-port
      -        port: 10259
      +        port: probe-port
      -        port: 10259
      +        port: probe-port
- stage: control-plane
  version: v1.34.3
  nodes: []
  changes:
  - description: update ConfigMap kube-system/kubeadm-config
    subject: ConfigMap kube-system/kubeadm-config
    diff: |-
      -    kubernetesVersion: v1.33.4
      +    kubernetesVersion: v1.34.3
    clusterWide: true
- stage: addons
  version: v1.34.3
  nodes:
  - cp1.corp.example
  changes:
  - description: pull registry.k8s.io/coredns/coredns:v1.12.1
  - description: pull registry.k8s.io/kube-proxy:v1.34.3
- stage: addons
  version: v1.34.3
  nodes: []
  changes:
  - description: update Deployment kube-system/coredns
    subject: Deployment kube-system/coredns
    diff: |-
      -        image: registry.k8s.io/coredns/coredns:v1.12.0
      +        image: registry.k8s.io/coredns/coredns:v1.12.1
      -            port: 8080
      +            port: liveness-probe
      +        - containerPort: 8080
      +          name: liveness-probe
      +        - containerPort: 8181
      +          name: readiness-probe
      -            port: 8181
      +            port: readiness-probe
    clusterWide: true
  - description: update DaemonSet kube-system/kube-proxy
    subject: DaemonSet kube-system/kube-proxy
    diff: |-
      -        image: registry.k8s.io/kube-proxy:v1.33.4
      +        image: registry.k8s.io/kube-proxy:v1.34.3
    clusterWide: true
- stage: kubelet
  version: v1.34.3
  nodes:
  - cp1.corp.example
  - w1.corp.example
  - w2.corp.example
  changes:
  - description: create /var/lib/kubelet/instance-config.yaml
    subject: /var/lib/kubelet/instance-config.yaml
    diff: "+containerRuntimeEndpoint: unix:///var/run/containerd/containerd.sock"
  - description: update /var/lib/kubelet/config.yaml
    subject: /var/lib/kubelet/config.yaml
    diff: |-
      +containerRuntimeEndpoint: unix:///var/run/containerd/containerd.sock
      +maxPods: 150
  - description: update /var/lib/kubelet/kubeadm-flags.env
    subject: /var/lib/kubelet/kubeadm-flags.env
    diff: ---container-runtime-endpoint=unix:///var/run/containerd/containerd.sock
  - description: update the Node
    subject: Node
    diff: |-
      -  annotations:
      -    kubeadm.alpha.kubernetes.io/cri-socket: unix:///var/run/containerd/containerd.sock
  - description: install v1.34.3 as /usr/bin/kubelet
    subject: /usr/bin/kubelet
  - description: install v1.34.3 as /usr/bin/kubeadm
    subject: /usr/bin/kubeadm
  - description: install v1.34.3 as /usr/bin/kubectl
    subject: /usr/bin/kubectl
  - description: restart the kubelet
findings:
- check: EtcdUpgradePath
  severity: advice
  message: "cp1.corp.example: etcd's guide advises v3.5.32 or later before 3.6; it runs v3.5.16 (its tag says v3.5.21-0)"
  fix: none is needed; to follow the guide, first pin etcd.local.imageTag to 3.5.32-0 or later and upgrade each control plane to it
nodes:
  cp1.corp.example:
    controlPlane: true
    kubelet: v1.33.4
    eligible: true
    digests:
      /etc/kubernetes/manifests/etcd.yaml: e1130c0470588149
      /etc/kubernetes/manifests/kube-apiserver.yaml: 4be0b72736787d08
      /etc/kubernetes/manifests/kube-controller-manager.yaml: 4242e09bbfdb0b15
      /etc/kubernetes/manifests/kube-scheduler.yaml: 3cad496d3a92dff0
      /var/lib/kubelet/config.yaml: fcc721b0d1eed4c5
      /var/lib/kubelet/kubeadm-flags.env: e050c2ed2256401a
      ConfigMap kube-system/kubeadm-config: a2bc92c846026f7c
      ConfigMap kube-system/kubelet-config: 93b3d0ab0b157acf
  w1.corp.example:
    kubelet: v1.33.4
    eligible: true
    digests:
      /var/lib/kubelet/config.yaml: fcc721b0d1eed4c5
      /var/lib/kubelet/kubeadm-flags.env: 8f4bf5dab7a8a12a
  w2.corp.example:
    kubelet: v1.33.4
    eligible: true
    digests:
      /var/lib/kubelet/config.yaml: fcc721b0d1eed4c5
      /var/lib/kubelet/kubeadm-flags.env: b7ccb5f8c04d39b8
checksum: 3405f8c8c41421b7ff1e4ef693e489b700b8fb8d857739b6407a45f466b12e43
