apiVersion: cluster.x-k8s.io/v1beta1
kind: Cluster
metadata: {name: old, namespace: legacy}
spec:
  controlPlaneRef: {kind: KubeadmControlPlane, name: old-cp}
  infrastructureRef: {kind: VSphereCluster, name: old-infra}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: VSphereCluster
metadata: {name: old-infra}
spec:
  server: vcenter.example.com
  controlPlaneEndpoint: {host: 192.0.2.10, port: 6443}
  identityRef: {kind: Secret, name: old}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: VSphereMachineTemplate
metadata: {name: shared}
spec:
  template:
    spec:
      datacenter: dc1
      template: ubuntu-2204
      network: {devices: [{networkName: nodes, dhcp4: true}]}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta1
kind: KubeadmControlPlane
metadata: {name: old-cp}
spec:
  replicas: 3
  version: v1.29.3
  machineTemplate:
    nodeDrainTimeout: 10m0s
    infrastructureRef: {kind: VSphereMachineTemplate, name: shared}
  kubeadmConfigSpec:
    clusterConfiguration:
      apiServer: {extraArgs: {profiling: "false"}}
    preKubeadmCommands: ['hostname "{{ ds.meta_data.hostname }}"']
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta1
kind: KubeadmConfigTemplate
metadata: {name: workers}
spec:
  template:
    spec:
      verbosity: 5
      joinConfiguration: {nodeRegistration: {criSocket: /run/containerd/containerd.sock}}
      users: [{name: capv, passwd: hunter2}]
      files:
        - {path: /etc/motd, content: "Welcome\n"}
        - {path: /etc/login.conf, encoding: base64, content: cGFzc3dvcmQgPSBodW50ZXIyCg==}
---
apiVersion: cluster.x-k8s.io/v1beta1
kind: MachineDeployment
metadata:
  name: old-md-0
  annotations: {machinedeployment.clusters.x-k8s.io/revision: "4"}
spec:
  clusterName: old
  replicas: 2
  selector: {matchLabels: {cluster.x-k8s.io/cluster-name: old, pool: md-0}}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 2}}
  template:
    metadata: {labels: {pool: md-0}}
    spec:
      clusterName: old
      version: v1.29.3
      bootstrap: {configRef: {kind: KubeadmConfigTemplate, name: workers}}
      infrastructureRef: {kind: VSphereMachineTemplate, name: shared}
---
apiVersion: cluster.x-k8s.io/v1beta1
kind: MachineHealthCheck
metadata: {name: watch}
spec:
  clusterName: old
  selector: {matchLabels: {cluster.x-k8s.io/deployment-name: old-md-0}}
  unhealthyConditions: [{type: Ready, status: Unknown, timeout: 300s}]
