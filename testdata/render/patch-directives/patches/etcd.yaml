spec:
  volumes:
  - name: etcd-data
    hostPath: null
    emptyDir: {}
