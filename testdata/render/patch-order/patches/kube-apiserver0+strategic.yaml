metadata:
  annotations: {first: file-0, last: file-0}
---
metadata:
  annotations: {first: file-0-document-2}
