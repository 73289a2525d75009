# vllm-ascend on Atlas A3, with a disk on each host and Mooncake over the hosts' network.
# It has never run on an NPU. It expects Ascend's device plugin and container runtime, which give
# the Pod its devices and the driver. The pool's own Pods need neither.
node:
  memory: 256Gi
  cpu: "2"
  pod: &hosts
    spec:
      nodeSelector: {accelerator: huawei-Ascend910}
      tolerations:
        - {key: huawei.com/Ascend910, operator: Exists}
disk:
  size: 200Gi
  # Not on the kubelet's disk.
  hostPath: /mnt/nvme/kv
backend:
  type: mooncake
  mooncake:
    # They run the nodes' image, and these hosts are often a cluster's only ones with Arm.
    master: {pod: *hosts}
    owners: {replicas: 2, memory: 64Gi, pod: *hosts}

engines:
  qwen:
    replicas: 2
    pod:
      spec:
        nodeSelector: {accelerator: huawei-Ascend910}
        tolerations:
          - {key: huawei.com/Ascend910, operator: Exists}
        containers:
          - name: vllm
            # Yours: vllm-ascend's image for A3, with this project installed.
            image: registry.example/vllm-ascend-with-ascend-store:0.23.0-a3
            # Not `command`, which would skip an entry point that sets CANN's variables.
            args:
              - vllm
              - serve
              - Qwen/Qwen3-32B
              - --tensor-parallel-size=4
              - --max-model-len=32768
              - --enable-prompt-tokens-details
              - --kv-transfer-config
              - '{"kv_connector": "AscendPoolConnector", "kv_role": "kv_both"}'
            env:
              - {name: HF_HOME, value: /models}
              - {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}
              - {name: HCCL_OP_EXPANSION_MODE, value: AIV}
              - {name: HCCL_BUFFSIZE, value: "1024"}
              - {name: HCCL_IF_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              - {name: HCCL_SOCKET_IFNAME, value: eth0}
              - {name: GLOO_SOCKET_IFNAME, value: eth0}
            ports:
              - {name: http, containerPort: 8000}
            readinessProbe:
              httpGet: {path: /health, port: 8000}
            resources:
              requests: {cpu: "16", memory: 128Gi}
              # A host has 16, two to a card, so ask for an even number.
              # Some clusters name it huawei.com/ascend-1980: see `kubectl describe node`.
              limits: {memory: 128Gi, huawei.com/Ascend910: 4}
            volumeMounts:
              - {name: models, mountPath: /models}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - {name: models, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
