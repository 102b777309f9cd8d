spec:
  containers:
  - name: backup
    image: busybox:1
    args: [sleep, "86400"]
  tolerations:
  - operator: Exists
