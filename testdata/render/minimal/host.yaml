nodeName: cp1
advertiseAddress: 10.77.0.11
bindPort: 6443
existingPaths:
- /etc/ca-certificates
- /usr/local/share/ca-certificates
- /usr/share/ca-certificates
- /etc/kubernetes/pki/ca.key
env: {}
