metadata:
  labels:
    tier: null
    corp.example/zone: a
spec:
  priority: null
  terminationGracePeriodSeconds: 60
