apiVersion: anywhere.eks.amazonaws.com/v1alpha1
kind: Cluster
metadata:
  name: shop
spec:
  kubernetesVersion: "1.30"
  clusterNetwork:
    cniConfig:
      cilium: {}
    pods:
      cidrBlocks: [192.168.0.0/16]
    services:
      cidrBlocks: [10.96.0.0/12]
  controlPlaneConfiguration:
    count: 3
    endpoint:
      host: 10.0.0.10
    machineGroupRef: {kind: VSphereMachineConfig, name: small}
  workerNodeGroupConfigurations:
    - name: web
      count: 4
      autoscalingConfiguration: {minCount: 2, maxCount: 9}
      labels: {tier: web}
      taints:
        - {key: team, value: web, effect: NoSchedule}
      machineGroupRef: {kind: VSphereMachineConfig, name: large}
  datacenterRef: {kind: VSphereDatacenterConfig, name: north}
---
apiVersion: anywhere.eks.amazonaws.com/v1alpha1
kind: VSphereDatacenterConfig
metadata:
  name: north
spec:
  server: vcenter.example.com
  datacenter: dc1
  network: nodes
  insecure: false
  thumbprint: "AB:CD"
---
apiVersion: anywhere.eks.amazonaws.com/v1alpha1
kind: VSphereMachineConfig
metadata:
  name: small
spec:
  osFamily: ubuntu
  template: ubuntu-1.30
  datastore: ssd
  users:
    - name: ops
      sshAuthorizedKeys:
        - ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f
---
apiVersion: anywhere.eks.amazonaws.com/v1alpha1
kind: VSphereMachineConfig
metadata:
  name: large
spec:
  numCPUs: 8
  osFamily: ubuntu
  template: ubuntu-1.30
  datastore: ssd
  users:
    - name: ops
      sshAuthorizedKeys:
        - ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f
