spec:
  replicas: 3
  template:
    spec:
      nodeSelector:
        corp.example/pool: system
      tolerations:
      - operator: Exists
      containers:
      - name: coredns
        ports:
        - containerPort: 9154
          name: debug
        resources:
          limits:
            memory: 0.5Gi
