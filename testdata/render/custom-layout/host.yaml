nodeName: srv11.corp.example
advertiseAddress: 10.77.0.11
bindPort: 8443
existingPaths:
- /etc/ca-certificates
- /usr/local/share/ca-certificates
- /usr/share/ca-certificates
- /srv/kubernetes/pki/ca.key
env: {}
