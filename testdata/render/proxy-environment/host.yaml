nodeName: cp1
advertiseAddress: 10.77.0.11
bindPort: 6443
existingPaths:
- /etc/ca-certificates
- /usr/local/share/ca-certificates
- /usr/share/ca-certificates
- /etc/kubernetes/pki/ca.key
env:
  no_proxy: localhost,10.0.0.0/8,.corp.example
  HTTPS_PROXY: http://proxy.corp.example:3128
  http_proxy: http://proxy.corp.example:3128
  FTP_PROXY: ''
