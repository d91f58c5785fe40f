version: 5
defaults:
  datadir: DATADIR
  data_hash: yaml_data
hierarchy:
  - name: One node
    path: "node/%{trusted.certname}.yaml"
  - name: The pool's keys in the spec
    datadir: hieradata
    paths:
      - "instance_pools/%{facts.kbuild_pool}_variables.yaml"
      - "instance_pools/%{facts.kbuild_pool}_classes.yaml"
  - name: Groups of nodes
    paths:
      - "pool/%{facts.kbuild_pool}.yaml"
      - "role/%{facts.kbuild_role}.yaml"
      - "platform/%{facts.kbuild_platform}.yaml"
      - "cluster/%{facts.kbuild_cluster}.yaml"
  - name: The cluster's keys in the spec
    datadir: hieradata
    path: tarmak.yaml
  - name: All nodes
    path: common.yaml
