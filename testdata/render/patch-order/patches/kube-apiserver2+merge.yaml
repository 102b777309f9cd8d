metadata:
  annotations: {last: file-2}
