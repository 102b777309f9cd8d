nodeName: cp1
advertiseAddress: 10.77.0.11
bindPort: 6443
existingPaths:
- /etc/kubernetes/pki/ca.key
env: {}
