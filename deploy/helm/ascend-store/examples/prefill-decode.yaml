# Prefill and decode apart, on Atlas A2. vllm-ascend's connector hands each request over. The pool
# keeps prompts, and what the decoder generates, for the prefill of later turns.
# Put vllm-ascend's proxy, or your own router, in front of the two Services.
# It has never run on an NPU.
node:
  memory: 128Gi
  cpu: "2"
  pod:
    spec:
      nodeSelector: {accelerator: huawei-Ascend910}
backend:
  type: mooncake
  mooncake:
    owners: {replicas: 2, memory: 64Gi}

engines:
  prefill:
    replicas: 1
    pod:
      spec:
        nodeSelector: {accelerator: huawei-Ascend910}
        tolerations:
          - {key: huawei.com/Ascend910, operator: Exists}
        containers:
          - name: vllm
            # Yours: vllm-ascend's image, with this project installed.
            image: registry.example/vllm-ascend-with-ascend-store:0.23.0
            args:
              - vllm
              - serve
              - Qwen/Qwen3-8B
              - --tensor-parallel-size=2
              - --max-model-len=32768
              - --kv-transfer-config
              - |
                {"kv_connector": "MultiConnector", "kv_role": "kv_producer",
                 "kv_load_failure_policy": "recompute",
                 "kv_connector_extra_config": {"connectors": [
                   {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer", "kv_port": "20001",
                    "kv_connector_extra_config": {"prefill": {"dp_size": 1, "tp_size": 2},
                                                  "decode": {"dp_size": 1, "tp_size": 2}}},
                   {"kv_connector": "AscendPoolConnector", "kv_role": "kv_producer"}]}}
            env: &env
              - {name: PYTHONHASHSEED, value: "0"}
              - {name: HF_HOME, value: /models}
              - {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}
              - {name: VLLM_HOST_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              - {name: HCCL_IF_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              - {name: HCCL_SOCKET_IFNAME, value: eth0}
              - {name: GLOO_SOCKET_IFNAME, value: eth0}
              # On A2 alone.
              - {name: HCCL_INTRA_ROCE_ENABLE, value: "1"}
            readinessProbe: &probe
              httpGet: {path: /health, port: 8000}
            resources: &resources
              requests: {cpu: "16", memory: 64Gi}
              limits: {memory: 64Gi, huawei.com/Ascend910: 2}
            volumeMounts: &mounts
              - {name: models, mountPath: /models}
              - {name: shm, mountPath: /dev/shm}
              - {name: hccn, mountPath: /etc/hccn.conf, readOnly: true}
        volumes: &volumes
          - {name: models, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
          - {name: hccn, hostPath: {path: /etc/hccn.conf, type: File}}
  decode:
    replicas: 1
    pod:
      spec:
        nodeSelector: {accelerator: huawei-Ascend910}
        tolerations:
          - {key: huawei.com/Ascend910, operator: Exists}
        containers:
          - name: vllm
            # Yours: vllm-ascend's image, with this project installed.
            image: registry.example/vllm-ascend-with-ascend-store:0.23.0
            args:
              - vllm
              - serve
              - Qwen/Qwen3-8B
              - --tensor-parallel-size=2
              - --max-model-len=32768
              - --kv-transfer-config
              - |
                {"kv_connector": "MultiConnector", "kv_role": "kv_consumer",
                 "kv_load_failure_policy": "recompute",
                 "kv_connector_extra_config": {"connectors": [
                   {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_consumer", "kv_port": "20001",
                    "kv_connector_extra_config": {"prefill": {"dp_size": 1, "tp_size": 2},
                                                  "decode": {"dp_size": 1, "tp_size": 2}}},
                   {"kv_connector": "AscendPoolConnector", "kv_role": "kv_consumer",
                    "kv_connector_extra_config": {"enable_lookup": false, "save_decode_cache": true}}]}}
            env: *env
            readinessProbe: *probe
            resources: *resources
            volumeMounts: *mounts
        volumes: *volumes
