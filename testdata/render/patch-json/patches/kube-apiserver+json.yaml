- op: add
  path: /spec/containers/0/command/-
  value: --profiling=false
- op: replace
  path: /spec/containers/0/resources/requests/cpu
  value: 1
- op: remove
  path: /spec/containers/0/readinessProbe
