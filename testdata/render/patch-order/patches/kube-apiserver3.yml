metadata:
  annotations: {last: skipped-for-its-extension}
