# What each kubeadm release does. A map of tags is keyed by the first patch that uses the tag.
# `tried` means compared with the real kubeadm of that minor.

# The first minor is not an upgrade target. It is listed to recognise the default files of a cluster that runs it.
minors:
  - minor: 29
    newestPatch: 15
    tried: true
    etcd: {0: 3.5.10-0, 3: 3.5.12-0, 9: 3.5.15-0, 11: 3.5.16-0}
    coredns: {0: v1.11.1}
    pause: "3.9"
  - minor: 30
    newestPatch: 14
    tried: true
    etcd: {0: 3.5.12-0, 5: 3.5.15-0}
    coredns: {0: v1.11.1, 5: v1.11.3}
    pause: "3.9"
  - minor: 31
    newestPatch: 14
    tried: true
    etcd: {0: 3.5.15-0, 14: 3.5.24-0}
    coredns: {0: v1.11.1, 1: v1.11.3}
    pause: "3.10"
  - minor: 32
    newestPatch: 13
    tried: true
    etcd: {0: 3.5.16-0, 10: 3.5.24-0}
    coredns: {0: v1.11.3}
    pause: "3.10"
  - minor: 33
    newestPatch: 13
    tried: true
    etcd: {0: 3.5.21-0, 6: 3.5.24-0}
    coredns: {0: v1.12.0}
    pause: "3.10"
  - minor: 34
    newestPatch: 10
    tried: true
    etcd: {0: 3.6.4-0, 2: 3.6.5-0}
    coredns: {0: v1.12.1}
    pause: 3.10.1
  - minor: 35
    newestPatch: 9
    tried: true
    etcd: {0: 3.6.6-0}
    coredns: {0: v1.13.1}
    pause: 3.10.1
  - minor: 36
    newestPatch: 5
    tried: true
    etcd: {0: 3.6.8-0}
    coredns: {0: v1.14.2}
    pause: 3.10.2
  - minor: 37
    newestPatch: 3
    tried: false
    etcd: {0: 3.7.0-0}
    coredns: {0: v1.14.6}
    pause: 3.10.2
  # Known only from the notes of its first alpha release.
  - minor: 38
    newestPatch: 0
    tried: false
    etcd: {0: 3.7.1-0}
    coredns: {0: v1.14.7}
    pause: 3.10.2

# Each change applies from the minor in `from`. `backports` maps an earlier minor to its first patch with the change.
changes:
  text-log-options: {from: 30}
  authorization-config-alone: {from: 30}
  timeout-for-control-plane: {from: 34, backports: {29: 0}}
  v1beta4: {from: 31}
  etcd-livez: {from: 31}
  narrow-pki-mounts: {from: 31}
  scheduler-livez: {from: 32}
  sorted-env: {from: 32}
  coredns-cache-exclusions: {from: 32}
  crash-loop-back-off: {from: 32}
  upgrade-phases: {from: 32}
  named-probe-ports: {from: 34}
  no-creation-timestamp: {from: 34}
  etcd-feature-gates: {from: 34}
  no-static-pod-references: {from: 34}
  no-pause-flag: {from: 35}
  fail-cgroup-v1: {from: 35}
  runtime-config-call: {from: 35}
  ipvs-deprecated: {from: 35}
  no-flex-volume: {from: 36}
  extra-args-last: {from: 36, backports: {32: 12, 33: 8, 34: 4, 35: 1}}
  explicit-proxy-mode: {from: 37}
  selinux-mount: {from: 37}
  cgroup-v1-may-be-removed: {from: 38}
  kubelet-client-binding: {from: 37, backports: {33: 12, 34: 8, 35: 5, 36: 1}}

# kubeadm's own feature gates: the minors in which each appeared, became the default and was locked.
gates:
  ControlPlaneKubeletLocalMode: {known: 31, default: 33, locked: 35}
  NodeLocalCRISocket: {known: 32, default: 34, locked: 36}
