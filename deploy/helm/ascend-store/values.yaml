# docs/guides/operations/kubernetes.md is the manual. Sizes are Kubernetes quantities, such as 64Gi or 1.5T.

image:
  # Required: the project publishes no image. Build deploy/Dockerfile and push it.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  # Such as sha256:..., which beats the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# daemonset: a node on every host, which engines reach through a host path.
# sidecar: a node in each engine's Pod. It needs no host path, and passes Pod Security `restricted`.
mode: daemonset

# A folder on every host, which is made if it is missing. The release's private folders go inside it.
hostPath: /var/lib/ascend-store
# The release's rules are carried over from this folder, which an init container mounts read-only.
# Empty it once every host has started a node.
previousHostPath: /var/tmp

# Of every container of the pool, but the one that gives them the hosts' folders.
# Engines need the group, and may have any user.
user: 10001
group: 10001

node:
  # The container's request and limit. The pool gets what the node's own needs leave.
  memory: 4Gi
  # A request. There is no limit, since a throttled node makes lookups late.
  cpu: "1"
  # Further limits, such as a device for Memcache: {huawei.com/Ascend910: 1}
  limits: {}
  # A node that is ending writes its pages to the disk and the backend for at most twice this.
  gracePeriodSeconds: 20
  # plain or json
  logFormat: json
  # "[::]" in a cluster with only IPv6.
  listenOn: 0.0.0.0
  # As in a container. ASCEND_STORE_* variables set any other setting. A name here replaces the
  # chart's own, and the URLs below may use it as $(NAME).
  env: []
  volumes: []
  volumeMounts: []
  # The rest is for the DaemonSet alone.
  maxUnavailable: 1
  pod:
    labels: {}
    annotations: {}
    # Fields of a Pod's spec, such as nodeSelector, affinity and priorityClassName, but not its
    # containers or volumes. The stores below each take the same `pod`.
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: huawei.com/Ascend910, operator: Exists}

disk:
  # Setting it turns the disk tier on.
  size: ""
  # A folder on a local disk. By default `hostPath`, whose disk is usually the kubelet's,
  # which evicts Pods when it fills. A sidecar uses an emptyDir.
  hostPath: ""

# The store that joins the hosts into one pool.
backend:
  # none, or what the chart deploys: mooncake or redis.
  type: none
  # Or one that is already running: mooncake://, memcache://, yuanrong:// or redis://, or a bare
  # name whose file you mount through node.volumes. $(HOST_IP) and $(POD_IP) are filled in.
  url: ""
  # Redis's password. The chart's own Redis gets a generated one if this names no Secret.
  password: {secret: "", key: password}
  # What each node lends to Mooncake or Memcache, out of node.memory.
  lend: ""
  redis:
    memory: 8Gi
    cpu: "1"
    pod: {}
  mooncake:
    master:
      memory: 2Gi
      cpu: "1"
      args: []
      env: []
      pod: {}
    # The Pods whose memory holds the pages. With backend.lend there may be none.
    owners:
      replicas: 2
      memory: 8Gi
      cpu: "1"
      args: []
      env: []
      pod: {}

# The Redis through which any node answers for all, and rules reach every node.
fleet:
  # redis deploys one. With none and no url, each node answers for itself alone.
  type: redis
  # One that is already running, which beats `type`. Give each release its own database.
  url: ""
  password: {secret: "", key: password}
  redis:
    memory: 256Mi
    cpu: 100m
    pod: {}

# For both of the chart's Redis servers. It needs valkey-server, sh, tr and sha256sum.
redisImage: valkey/valkey:9.1.0

# Mooncake over RDMA, for the nodes and the owners.
rdma:
  # The device plugin's resource, such as rdma/hca. Setting it turns RDMA on.
  resource: ""
  # Such as mlx5_0,mlx5_1. By default Mooncake finds them.
  devices: ""

# Whatever names no Secret is generated once, and kept. `helm template` and Argo CD cannot keep
# it, so with them name a Secret for the TLS, the tokens and each password.
admin:
  port: 7400
  tls:
    # With tls.crt and tls.key.
    secret: ""
    # Or have cert-manager issue it: {name: my-ca, kind: ClusterIssuer}
    issuerRef: {}
    # The key that holds the CA, for `helm test`. Empty for a public CA.
    caKey: ca.crt
    # Besides the Service's and localhost. A generated certificate keeps those of the install.
    dnsNames: []
  tokens:
    secret: ""
    adminKey: admin-token
    # Empty for no read-only role. No node starts while the Secret lacks a key that is named here.
    readKey: read-token

metrics:
  port: 7401
  # The next two need the Prometheus Operator. Its selectors must match their labels.
  podMonitor: {enabled: false, labels: {}, interval: 30s}
  rules: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's sidecar.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

# Each list has the peers of a NetworkPolicy, and an empty one admits nobody.
networkPolicy:
  enabled: true
  adminFrom:
    - podSelector: {}
  metricsFrom:
    - namespaceSelector: {}
  # Who else may reach the backend and the memory that nodes lend: engines that use direct
  # transfer, and the other members of a Mooncake or Memcache that is already running.
  backendFrom: []

# The name of vLLM's container in your own Deployments, for the patch that joins them.
engineContainer: vllm

# Deployments of vLLM for the chart to make and join, each with a Service. See examples/.
#   NAME: {replicas: 1, port: 8000, strategy: {}, pod: {labels: {}, annotations: {}, spec: {}}}
# The first container of the spec is the engine.
engines: {}
