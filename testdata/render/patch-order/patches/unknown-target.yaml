metadata:
  annotations: {last: skipped-for-its-target}
