metadata:
  annotations:
    corp.example/owner: platform
spec:
  containers:
  - name: kube-apiserver
    env:
    - name: HTTPS_PROXY
      value: http://patched.corp.example:3128
    - name: GOGC
      value: "50"
    ports:
    - name: metrics
      containerPort: 9443
    resources:
      requests:
        cpu: 0.5
        memory: 1024Mi
      limits:
        cpu: 2000m
        memory: 1.5Gi
    volumeMounts:
    - name: audit
      mountPath: /var/log/audit
    - mountPath: /etc/ssl/certs
      readOnly: false
  volumes:
  - name: audit
    hostPath:
      path: /var/log/audit
      type: DirectoryOrCreate
  - name: ca-certs
    hostPath:
      path: /opt/trust
