# Who did what to which object. Bodies are never logged, since they may hold secrets.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: None
    nonResourceURLs: [/healthz*, /livez*, /readyz*]
  # The control plane's own reads and heartbeats would drown everything else.
  - level: None
    users: [system:apiserver, system:kube-controller-manager, system:kube-scheduler, berth:admin]
    verbs: [get, list, watch]
  - level: None
    users: [system:apiserver]
    resources: [{group: coordination.k8s.io, resources: [leases]}]
  - level: None
    userGroups: [system:nodes]
    resources: [{group: coordination.k8s.io, resources: [leases]}]
  - level: Metadata
