- op: move
  from: /metadata/annotations/last
  path: /metadata/annotations/moved
