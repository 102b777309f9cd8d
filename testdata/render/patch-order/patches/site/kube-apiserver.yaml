metadata:
  annotations: {nested: subfolder}
